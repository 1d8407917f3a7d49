import json
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from mixtune.cli.app import app
from mixtune.errors import UserError
from mixtune.spec import parse_evaluation
from mixtune_data.tokenizer import PLAIN_TEMPLATE
from mixtune_trainers.compare.evaluate import evaluate_here
from mixtune_trainers.compare.rows import draw
from mixtune_trainers.compare.scores import side_by_side
from mixtune_trainers.export.chat import LanguageModel
from mixtune_trainers.metrics.figure import Case
from tests.data.jobs import assistant, questions, user, write_rows
from tests.trainers.compare.conftest import ROWS, SYSTEM
from tests.trainers.metrics.judge_server import judge_server

NEW_ROWS = [{"Ask": f"every {word} in town knows {n}", "Bin": word} for n, word in enumerate(["mill", "river"] * 3)]


def greedy(model, tokenizer, messages, tokens):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        made = model.generate(**prompt, do_sample=False, max_new_tokens=tokens)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode([token for token in made.tolist() if token != tokenizer.eos_token_id]).strip()


@pytest.fixture
def echo(monkeypatch):
    """Every model answers with its prompt."""

    class Echo(LanguageModel):
        def generate(self, requests):
            return ((index, token) for index, request in enumerate(requests) for token in request.prompt)

    monkeypatch.setattr(
        LanguageModel, "load", lambda model, device, tokenizer: Echo(None, tokenizer, frozenset(), None)
    )


def scored(models, path, **settings):
    return evaluate_here(parse_evaluation({"models": [*map(str, models)], "data": path, **settings}), print)


def test_a_split_that_is_named_is_the_one_that_is_scored(tmp_path):
    for split, count in (("train", 3), ("validation", 4), ("test", 5)):
        write_rows(tmp_path / f"{split}.jsonl", questions(count))
    for named, count in (({}, 4), ({"split": "test"}, 5), ({"split": "train"}, 3)):
        spec = parse_evaluation({"models": ["base"], "data": {"path": str(tmp_path), **named}})
        assert draw(spec.data, None, 0, to_score=True).available == count


def test_the_command_gives_the_answers_of_transformers_for_a_base_a_run_and_its_checkpoints(run, tiny_model, tmp_path):
    data, answers = write_rows(tmp_path / "test.jsonl", ROWS[:2] + NEW_ROWS), tmp_path / "answers.jsonl"
    models = [str(tiny_model), str(run.folder), f"{run.folder}@4", str(run.folder.checkpoint(2))]
    options = ["--data", data, "--max-tokens", "4", "--predictions", str(answers), "--json"]
    done = CliRunner().invoke(app, ["eval", *models, *options], catch_exceptions=False)
    result, rows = json.loads(done.stdout), [*map(json.loads, answers.read_text().splitlines())]
    assert [model["name"] for model in result["models"]] == models
    assert [(row["origin"], row["repeat"]) for row in rows] == [(f"test.jsonl:{n}", n < 3) for n in range(1, 9)]
    assert list(result["models"][1]["scores"]) == ["accuracy", "no_label", "macro_f1"]
    assert [result["models"][1][key]["accuracy"]["rows"] for key in ("scores", "clean_scores")] == [8, 6]

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    plain = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoPeftModelForCausalLM.from_pretrained(str(run.folder.model)),
    )
    for row in rows[1:4]:
        messages = [{"role": "system", "content": SYSTEM}, user(row["prompt"])]
        base, tuned = (greedy(model, tokenizer, messages, 4) for model in plain)
        assert [row["answers"][name] for name in models[:3]] == [base, tuned, tuned]
        assert base != tuned
    assert any(row["answers"][models[3]] != row["answers"][models[1]] for row in rows)


def test_a_sample_is_seeded_says_its_size_and_is_not_the_start_of_the_file(echo, tiny_model, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", questions(200))
    (result, rows), (_, again), (_, other) = (scored([tiny_model], data, rows=20, seed=seed) for seed in (1, 1, 2))
    assert (result.rows, result.rows_available) == (20, 200)
    assert rows == again != other
    assert int(rows[-1].origin.partition(":")[2]) > 100


@pytest.mark.parametrize("from_file", [False, True])
def test_shots_show_every_label_and_never_a_scored_row(echo, run, tmp_path, from_file):
    data = write_rows(tmp_path / "test.jsonl", 2 * ROWS[:9])
    others = {"shots_from": write_rows(tmp_path / "train.jsonl", ROWS[:12])} if from_file else {}
    result, rows = scored([run.folder], data, shots=3, **others)
    tuned, base = (model.name for model in result.models)
    assert base == f"{run.spec.model.path}, 3 shots"
    assert len(rows) == result.rows_available == (18 if from_file else 12)
    for row in rows:
        shown = [one for one in ROWS[:12] if f"{one['Ask']}<" in row.answers[base] and one["Ask"] != row.prompt]
        assert sorted(one["Bin"] for one in shown) == ["mill", "river", "stone"]
        assert not {one["Ask"] for one in shown} & {one.prompt for one in rows}
        assert row.answers[base].count(SYSTEM) == row.answers[tuned].count(SYSTEM) == 1


def test_each_model_gets_its_own_template_and_a_row_that_one_cannot_take_is_scored_for_none(echo, tiny_model, tmp_path):
    talk = [user("one"), assistant("two"), user("three"), assistant("four")]
    data = write_rows(tmp_path / "test.jsonl", [{"messages": talk}] * 2 + [{"question": "mill " * 3000, "answer": "a"}])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    models = [str(tiny_model), {"path": str(tiny_model), "chat_template": template}]
    result, rows = evaluate_here(parse_evaluation({"models": models, "data": data}), print)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    render = tokenizer.apply_chat_template
    expected = [render(talk[:3], chat_template=t, add_generation_prompt=True, tokenize=False) for t in (None, template)]
    assert [*rows[0].answers.values()] == [text.strip() for text in expected]
    assert (result.rows, rows[0].reference) == (2, "four")
    assert "1 of 3 rows cannot be put to every model, and are scored for none. test.jsonl:3" in result.notes[0]


def test_a_judge_and_a_users_function_score_each_model(echo, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "turn_counter.py").write_text("def turns(answer):\n    return answer.count('assistant')\n")
    data = {"path": write_rows(tmp_path / "test.jsonl", questions(8)), "metrics": f"{tmp_path}/turn_counter.py:turns"}
    with judge_server() as (url, _):  # It prefers the longer answer.
        result, _ = scored([tiny_model], data, shots=2, judge={"url": url, "model": "wise"})
    alone, with_shots = (model.scores for model in result.models)
    assert (alone.keys(), with_shots["turns"].value, with_shots["turns"].difference) == ({"turns"}, 3, 2)
    assert (with_shots["judge"].value, with_shots["judge"].rows) == (1, 6)


def test_a_conversation_with_tools_is_asked_at_its_call(echo, tiny_model, tmp_path):
    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    talk = [user("Rain?"), assistant("", tool_calls=[call]), {"role": "tool", "content": "wet"}, assistant("Yes.")]
    model = {"path": str(tiny_model), "chat_template": PLAIN_TEMPLATE}
    spec = parse_evaluation({"models": [model], "data": write_rows(tmp_path / "test.jsonl", [{"messages": talk}])})
    result, (row,) = evaluate_here(spec, print)
    assert (row.prompt, json.loads(row.reference)) == ("Rain?", call["function"])
    assert list(result.models[0].scores) == ["tool_call", "tool_name"]


def test_a_model_without_a_template_continues_plain_shots_until_the_next_row(tiny_model, tmp_path, monkeypatch):
    asked = []

    class RunsOn(LanguageModel):
        def generate(self, requests):
            asked.extend(self.tokenizer.decode(one.prompt, skip_special_tokens=True) for one in requests)
            return ((0, token) for token in self.tokenizer.encode(" town\n\nQ: mill", add_special_tokens=False))

    monkeypatch.setattr(
        LanguageModel, "load", lambda model, device, tokenizer: RunsOn(None, tokenizer, frozenset(), None)
    )
    solved = write_rows(tmp_path / "train.jsonl", [{"text": "Q: river\nA: stone"}])
    data = {"path": write_rows(tmp_path / "test.jsonl", [{"text": "Q: name\nA: town"}]), "answer_markers": "A:"}
    result, _ = scored([tiny_model], data, shots=1, shots_from=solved)
    assert asked == ["Q: name\nA:", "Q: river\nA: stone\n\nQ: name\nA:"]
    assert [model.scores["exact_match"].value for model in result.models] == [0, 1]


def test_no_right_answer_in_twenty_does_not_prove_that_there_is_none():
    (scores,) = side_by_side(["exact_match"], [], [[Case("", "yes", "no")] * 20])
    assert scores["exact_match"].interval == pytest.approx((0, 0.161), abs=0.001)


def test_a_difference_is_paired_so_it_can_be_sure_where_the_two_intervals_overlap():
    cases = [[Case("", "yes", "yes" if n < right else "no") for n in range(100)] for right in (50, 58)]
    first, second = (scores["exact_match"] for scores in side_by_side(["exact_match"], [], cases))
    assert (first.value, first.difference, second.difference) == (0.5, None, pytest.approx(0.08))
    assert first.interval[1] > second.interval[0]
    assert second.difference_interval == pytest.approx((0.03, 0.135), abs=0.011)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"text": "plain"}], {}, "no answer to score"),
        (questions(3), {"shots": 3}, "leave no row to score"),
        (questions(3), {"shots": 4}, "Only 3 different rows"),
        (questions(3), {"models": [{"path": "MODEL", "step": 2}]}, "is no run folder"),
        (questions(3), {"data": {"path": "x", "holdout": 2}}, "data.holdout has no effect"),
        (questions(3), {"data": {"path": "x", "metrics": "judge"}}, "judge is missing"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_a_model_is_loaded(
    tiny_model, tmp_path, monkeypatch, rows, settings, message
):
    monkeypatch.delattr(LanguageModel, "load")
    given = {"models": ["MODEL"], "data": write_rows(tmp_path / "test.jsonl", rows), **settings}
    with pytest.raises(UserError, match=message):
        evaluate_here(parse_evaluation(json.loads(json.dumps(given).replace("MODEL", str(tiny_model)))), print)
