"""Held-out rows, the checks before step 1, and recognising the data again."""

import re
import shutil

import pytest

from mixtune.errors import UserError
from mixtune_data.prepare import check_unchanged
from mixtune_data.store import load_held_out
from tests.data.jobs import Run, documents, jsonl, questions, source, tiny_encoder, write_rows


def lines(examples):
    return {int(example.origin.partition(":")[2]) for example in examples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_repeated_question_never_lands_on_both_sides(tmp_path, tiny_model, stream):
    rows = questions(40) + [{"instruction": row["question"] + " ", "output": "Another answer"} for row in questions(40)]
    run = Run(tmp_path, tiny_model, source(tmp_path, rows, stream=stream), train={"epochs": 2})
    held_out, trained = lines(load_held_out(run.folder)["rows"]), lines(run.examples())
    assert (len(held_out), len(trained)) == (8, 72)
    assert not {line % 40 for line in held_out} & {line % 40 for line in trained}


def test_held_out_rows_follow_their_content_and_keep_all_their_pieces(tmp_path, tiny_model):
    def held_out(rows, **settings):
        run = Run(tmp_path, tiny_model, source(tmp_path, rows), train={"max_length": 32}, **settings)
        examples = load_held_out(run.folder)["rows"]
        assert not lines(examples) & lines(run.examples())
        assert len(examples) > len(lines(examples)) == 3
        return sorted(example.input_ids.tolist() for example in examples)

    assert held_out(documents(30)) == held_out(documents(30)[::-1], seed=1)


@pytest.mark.parametrize(
    ("rows", "holdout", "expected"),
    [(9, None, 0), (10, None, 1), (2700, None, 256), (20, 0, 0), (20, 7, 7), (20, 0.25, 5), (5, 0.01, 1)],
)
def test_how_many_rows_are_held_out(tmp_path, tiny_model, rows, holdout, expected):
    run = Run(tmp_path, tiny_model, source(tmp_path, documents(rows, length=(1, 1)), holdout=holdout))
    assert len(load_held_out(run.folder).get("rows", [])) == run.plan.sources[0].rows_held_out == expected


def test_a_stream_holds_out_rows_from_all_over_and_estimates_its_size(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("mixtune_data.survey.sample._SAMPLE_ROWS", 320)
    for shard in range(32):
        write_rows(tmp_path / f"shards/{shard}.jsonl", documents(50, seed=shard, length=(5, 9)))
    run = Run(tmp_path, tiny_model, {"name": "rows", "path": str(tmp_path / "shards"), "stream": True, "holdout": 32})
    held_out = [example.origin for example in load_held_out(run.folder)["rows"]]
    files, line_numbers = zip(*(origin.split(":") for origin in held_out), strict=True)
    assert len(held_out) == 32
    assert len(set(files)) >= 16
    assert max(map(int, line_numbers)) > 25
    assert len(run.examples()) == 1600 - 32 == pytest.approx(run.plan.sources[0].train.examples, rel=0.05)


def test_a_folders_validation_split_is_held_out(tmp_path, tiny_model):
    write_rows(tmp_path / "rows/train.jsonl", questions(20))
    write_rows(tmp_path / "rows/val.jsonl", questions(5, seed=3))
    (tmp_path / "rows/manifest.json").write_text('{"version": 2}')
    run = Run(tmp_path, tiny_model, {"name": "rows", "path": str(tmp_path / "rows")})
    run.prepare_again({})
    assert len(run.examples()) == 20
    assert [example.origin for example in load_held_out(run.folder)["rows"]] == [f"val.jsonl:{n}" for n in range(1, 6)]


def test_eval_path_is_evaluated_instead_and_rows_on_both_sides_are_reported(tmp_path, tiny_model):
    eval_path = write_rows(tmp_path / "eval.jsonl", questions(2) + questions(3, seed=4))
    run = Run(tmp_path, tiny_model, source(tmp_path, questions(20), eval_path=eval_path))
    assert len(run.examples()) == 20
    assert [example.origin for example in load_held_out(run.folder)["rows"]] == [f"eval.jsonl:{n}" for n in range(3, 6)]
    assert "eval.jsonl line 1: This held-out row repeats a trained row, exactly or nearly. So does 1" in run.warnings


@pytest.mark.parametrize(
    ("rows", "settings", "message", "param"),
    [
        (None, {}, r"second\.jsonl does not exist", "path"),
        ([], {}, "holds no rows", "path"),
        ([], {"replay": True}, "holds no rows", "path"),
        ([{"text": "short"}], {"min_chars": 50}, "All 1 rows are skipped.*min_chars", "path"),
        ([{"text": "fine"}] * 8 + [{}] * 2, {}, r"2 of 10 rows are broken.*max_broken.*line 9", "path"),
        ([{"prompt": "q", "chosen": "a", "rejected": "b"}], {"replay": True}, "cannot be replay", "path"),
        (questions(5), {"holdout": 5}, "leaves nothing to train", "holdout"),
        (questions(5), {"eval_path": "/no/eval.jsonl"}, "does not exist", "eval_path"),
    ],
)
def test_a_source_that_cannot_train_stops_the_run_and_is_named(tmp_path, tiny_model, rows, settings, message, param):
    second = source(tmp_path, rows or [], "second", **settings)
    if rows is None:
        (tmp_path / "second.jsonl").unlink()
    with pytest.raises(UserError, match=f"Source 'second': .*{message}") as raised:
        Run(tmp_path, tiny_model, source(tmp_path, questions(5)), second)
    assert raised.value.param == f"sources[1].{param}"


def test_broken_rows_up_to_max_broken_are_reported_with_their_lines(tmp_path, tiny_model):
    run = Run(tmp_path, tiny_model, source(tmp_path, [*questions(8), {}, 7], max_broken=0.2))
    assert [problem.line for problem in run.plan.problems if problem.line] == [9, 10]
    assert run.batches()[0].info.skipped == {"rows": {"unknown_columns": 1, "not_an_object": 1}}


def test_every_broken_line_of_a_small_file_is_named(tmp_path, tiny_model):
    rows = [
        {"question": "q", "answer": ""} if n % 2 else {"messages": [{"role": f"r{n}", "content": "c"}]}
        for n in range(120)
    ]
    problems = Run(tmp_path, tiny_model, source(tmp_path, rows + questions(1), max_broken=1)).plan.problems
    listed = [line for one in problems for line in re.findall(r"\d+", one.message.partition("at line")[2])]
    assert sorted([one.line for one in problems if one.line] + [int(line) for line in listed]) == list(range(1, 121))


def test_the_plan_has_the_system_prompt_that_every_trained_conversation_opens_with(tmp_path, tiny_model):
    def system_prompt(*sources):
        return Run(tmp_path, tiny_model, *sources).plan.system_prompt

    client = source(tmp_path, questions(3) + documents(1), system="Be brief.")
    assert system_prompt(client, source(tmp_path, questions(3), "general", replay=True, holdout=0)) == "Be brief."
    assert system_prompt(client, source(tmp_path, questions(3), "other")) is None
    assert system_prompt(source(tmp_path, questions(3))) is None


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"train": {"epochs": 12}}, "repeated 12.0 times"),
        ({"train": {"batch_examples": 2}, "compute": {"workers": 4}}, "about 2 examples for 4 workers"),
        ({"train": {"tokens": 200_000_000}}, "LoRA, the default"),
        ({"train": {"max_length": 24}}, "cut off before its end"),
        ({"train": {"max_length": 10**6}}, "the model was made for"),
    ],
)
def test_what_ruins_runs_is_warned_of(tmp_path, tiny_model, settings, warning):
    rows = source(tmp_path, [{"question": f"{n}", "answer": "the river runs " * 5} for n in range(20)])
    assert warning in Run(tmp_path, tiny_model, rows, **settings).warnings
    assert Run(tmp_path, tiny_model, rows).warnings == ""


@pytest.mark.parametrize("stream", [False, True])
def test_data_may_move_and_be_renamed(tmp_path, tiny_model, stream):
    for shard in range(3):
        write_rows(tmp_path / f"here/{shard}.jsonl", documents(10, seed=shard))
    run = Run(tmp_path, tiny_model, {"name": "rows", "path": str(tmp_path / "here"), "stream": stream})
    before = run.batches()
    shutil.move(tmp_path / "here", tmp_path / "there")
    shutil.move(tmp_path / "there/0.jsonl", tmp_path / "there/9.jsonl")
    run.prepare_again({"sources[0].path": str(tmp_path / "there")})
    assert [batch.info for batch in run.batches(before[0].info.position)] == [batch.info for batch in before[1:]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.write_text(file.read_text().replace("D1.5", "D1.X")), "a.jsonl has other content"),
        (lambda file: file.write_text(file.read_text() + "\n"), r"a.jsonl has [\d,]+ bytes instead of"),
        (lambda file: file.unlink(), "a.jsonl is gone"),
        (lambda file: write_rows(file.with_name("c.jsonl"), documents(1)), "c.jsonl is new"),
    ],
)
def test_other_content_is_refused_with_the_difference(tmp_path, tiny_model, change, message):
    write_rows(tmp_path / "rows/a.jsonl", documents(10))
    write_rows(tmp_path / "rows/b.jsonl", documents(10, seed=2))
    run = Run(tmp_path, tiny_model, {"name": "rows", "path": str(tmp_path / "rows")})
    change(tmp_path / "rows/a.jsonl")
    with pytest.raises(UserError, match=f"Source 'rows': .*{message}"):
        check_unchanged(run.plan.spec, run.folder)


def test_a_position_from_other_data_is_refused(tmp_path, tiny_model):
    position = Run(tmp_path, tiny_model, source(tmp_path, questions(5))).batches()[0].info.position
    with pytest.raises(UserError, match="other data"):
        Run(tmp_path, tiny_model, source(tmp_path, questions(6))).batches(position)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "header", "row"), [("rows.jsonl", "", '{"text": "row\\n%d"}\n'), ("rows.csv", "text\n", '"row\n%d"\n')]
)
def test_waiting_for_rows_pins_the_complete_ones(tmp_path, tiny_model, monkeypatch, stream, name, header, row):
    monkeypatch.setattr("mixtune_data.survey.growing.POLL_SECONDS", 0)
    text, file, said = header + "".join(row % number for number in range(9)), tmp_path / name, []
    states = iter([text[: len(header) + (rows + 1) * len(row % 0) - 3] for rows in (3, 4)])

    def write_more(message):
        if message.startswith("Waiting"):
            said.append(message)
            file.write_text(next(states))

    settings = {"name": "rows", "path": str(file), "wait_for_rows": 4, "stream": stream, "shuffle": False, "eos": False}
    run = Run(tmp_path, tiny_model, settings, on_progress=write_more)
    file.write_text(text)
    run.prepare_again({})

    assert "does not exist" in said[0]
    assert said[1:] == ["Waiting for 4 rows in rows: it has 3"]
    assert [tiny_encoder().codec.decode(e.input_ids) for e in run.examples()] == [
        f"row\n{number}" for number in range(4)
    ]


def test_a_last_row_without_its_line_break_counts_once_it_parses(tmp_path, tiny_model):
    (tmp_path / "rows.jsonl").write_text(jsonl(questions(3)).rstrip())
    assert (
        len(
            Run(
                tmp_path, tiny_model, {"name": "rows", "path": str(tmp_path / "rows.jsonl"), "wait_for_rows": 3}
            ).examples()
        )
        == 3
    )
