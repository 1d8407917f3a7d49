"""Which metrics a source gets, and that its held-out rows can be trusted."""

import json
import random
import string
from collections import Counter

import pytest

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.answers import AnswerShapes
from mixtune_data.rows.shapes import read_row
from mixtune_data.store import load_held_out, load_repeats
from tests.data.jobs import Run, assistant, source, user, write_rows

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def sentence(seed, length=14):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(length))


def lines(examples):
    return sorted(int(example.origin.rpartition(":")[2]) for example in examples)


@pytest.mark.parametrize(
    ("answer", "metrics"),
    [
        (lambda n: assistant(["yes", "no", "maybe"][n % 3]), ["accuracy", "macro_f1"]),
        (lambda n: assistant(f"<think>{sentence(n)}</think>{n % 2}"), ["accuracy", "macro_f1"]),
        (lambda n: assistant(f"{sentence(n)}\n#### 1,{n}00"), ["number"]),
        (lambda n: assistant(f"{sentence(n)} $\\boxed{{-{n}.5}}$"), ["number"]),
        (lambda n: assistant(str(n * 7)), ["number"]),
        (lambda n: assistant(json.dumps({"ok": n % 2})), ["json"]),
        (lambda n: assistant(f"```json\n[{n}]\n```"), ["json"]),
        (lambda n: assistant("", tool_calls=[CALL]) if n % 2 else assistant(sentence(n)), ["tool_call"]),
        (lambda n: assistant(sentence(n, 2)), ["exact_match"]),
        (lambda n: assistant(f"{sentence(n)} in {1900 + n}"), []),
    ],
)
def test_metrics_follow_from_the_answers_shape(answer, metrics):
    shapes, settings = AnswerShapes(), SourceSpec(name="rows", path="rows")
    for n in range(30):
        row = {"messages": [user(f"Q{n}"), answer(n)]}
        shapes.count(read_row(row, settings, has_template=True, version=2).shapes[0])
    assert shapes.metrics() == metrics


def test_held_out_rows_come_from_every_label_and_leave_each_in_training(tmp_path, tiny_model):
    names = ["common"] * 170 + [f"rare {n}" for n in range(12) for _ in range(2)] + ["alone"]
    rows = [{"text": sentence(n, 4), "label": name} for n, name in enumerate(names)]
    run = Run(tmp_path, tiny_model, source(tmp_path, rows))
    assert run.plan.sources[0].metrics == ["accuracy", "macro_f1"]
    assert run.plan.sources[0].labels[0] == "common"
    held_out = Counter(names[line - 1] for line in lines(load_held_out(run.folder)["rows"]))
    assert held_out == {"common": 8, **{f"rare {n}": 1 for n in range(12)}}
    assert {names[line - 1] for line in lines(run.examples())} == set(names)


def test_near_repeats_are_set_apart_but_not_rows_that_share_an_instruction_or_an_answer(tmp_path, tiny_model):
    def row(question, answer="billing"):
        return {"question": f"{sentence('instruction', 40)}\n{question}", "answer": answer}

    tests = [
        row(sentence(0), "another answer to the same question"),
        row(sentence(1).upper().replace(" ", " ,  ") + "?!"),
        row(sentence(2)[:30] + "x" + sentence(2)[31:]),
        row(f"please {sentence(3)}"),
        row(f"not {sentence(4)}", "refund"),
        row(sentence("new")),
        row("hi"),
        row(sentence(5, 5) + sentence("other half", 9)),
    ]
    eval_path = write_rows(tmp_path / "test.jsonl", tests)
    trained = source(tmp_path, [row(sentence(n)) for n in range(30)], eval_path=eval_path)
    run = Run(tmp_path, tiny_model, trained, train={"max_length": 512})
    assert lines(load_repeats(run.folder)["rows"]) == [1, 2, 3, 4]
    assert lines(load_held_out(run.folder)["rows"]) == [5, 6, 7, 8]
    assert run.plan.sources[0].repeated_rows == 4


def test_a_holdout_loses_the_rows_that_another_source_trains(tmp_path, tiny_model):
    texts = [{"text": sentence(n)} for n in range(20)]
    copies = [{"text": f"{row['text']} (copy)"} for row in texts[:10]]
    sources = source(tmp_path, texts, holdout=15), source(tmp_path, copies, "copies", holdout=0)
    run = Run(tmp_path, tiny_model, *sources)
    scored = lines(load_held_out(run.folder)["rows"])
    assert min(scored) > 10
    assert len(scored) + run.plan.sources[0].repeated_rows == 15
    assert load_repeats(run.folder) == {}


def test_a_streamed_source_trains_no_row_of_its_test_file_that_its_sample_missed(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("mixtune_data.survey.sample._SAMPLE_ROWS", 20)
    rows = [{"text": sentence(n, 4)} for n in range(100)]
    eval_path = write_rows(tmp_path / "test.jsonl", rows[:30])
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, stream=True, eval_path=eval_path))
    scored = set(lines(load_held_out(run.folder)["rows"]))
    assert scored == set(range(1, 101)) - set(lines(run.examples())) != set()


def test_a_test_file_of_trained_rows_only_is_still_evaluated_and_called_what_it_is(tmp_path, tiny_model):
    rows = source(tmp_path, [{"text": sentence(n)} for n in range(5)])
    run = Run(tmp_path, tiny_model, {**rows, "eval_path": rows["path"]})
    assert len(load_held_out(run.folder)["rows"]) == 5
    assert "the scores show what the model remembers" in run.warnings


@pytest.mark.parametrize("settings", [{}, {"stream": True}, {"ignore": ["who"]}, {"metrics": []}])
def test_a_groups_rows_stay_on_one_side(tmp_path, tiny_model, settings):
    owners = ["the largest"] * 60 + [f"customer {n % 20}" for n in range(60)]
    rows = [{"question": sentence(n, 4), "answer": "ab"[n % 2], "who": who} for n, who in enumerate(owners)]
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, group_by="who", **settings))
    held_out, trained = lines(load_held_out(run.folder)["rows"]), lines(run.examples())
    assert len(held_out) == 12
    assert {*held_out, *trained} == set(range(1, 121))
    assert not {owners[line - 1] for line in held_out} & {owners[line - 1] for line in trained}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_by": "customer"}, "no row has a value in such a column. The columns that are not trained are 'who'"),
        ({"group_by": "who"}, "No group of the 1 can be held out"),
        ({"metrics": "accuracy"}, "Use exact_match"),
        ({"metrics": "chrf", "train_on": "all"}, "does not mark the answers"),
        ({"metrics": "chrf", "template": "{question}"}, "plain text"),
    ],
)
def test_groups_and_metrics_that_cannot_work_are_refused(tmp_path, tiny_model, settings, message):
    rows = [{"question": f"Q{n}", "answer": f"a\n{n}", "who": "me"} for n in range(20)]
    with pytest.raises(UserError, match=message):
        Run(tmp_path, tiny_model, source(tmp_path, rows, **settings))
