"""A run folder as format version 1 wrote it. Later releases must open it: never regenerate the sample.

`format_1/job.json` was trained for 4 steps on 2 workers under ZeRO-3, in another place. `expected.json` has steps 5 to
8 of the same job when it runs for 8 steps without a stop.

`paused_1/job.json` has a counted and a streamed source under a forgetting budget, and got SIGINT in step 13 of 30.
Its `expected.json` is how the same release went on from there.
"""

import json
import shutil
from pathlib import Path

import pytest

from mixtune.errors import UserError
from mixtune.runs.checkpoints import list_checkpoints
from mixtune.spec import load_spec
from tests.support.local_run import LocalRun


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "moved")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def train(place, *settings, **options):
    return LocalRun(load_spec(place / "job.json", settings), place / "run").train(resume="must", **options)


def test_a_finished_run_is_left_as_it_is_and_other_data_or_settings_are_refused(kept, capsys):
    before = contents(kept / "run")
    train(kept)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match="seed: 42 before, 1 now"):
        train(kept, "seed=1")
    rows = (kept / "client.jsonl").read_text()
    (kept / "client.jsonl").write_text(rows.replace("It is 2.", "It is 3."))
    with pytest.raises(UserError, match=r"client\.jsonl"):
        train(kept)
    assert contents(kept / "run") == before


def test_a_kept_run_is_made_longer_on_another_layout_and_the_users_files_in_it_stay(kept):
    mine = [kept / "run" / name for name in ("model/tuned.gguf", "checkpoints/step-2/notes.txt", "data/more.jsonl")]
    for file in mine:
        file.write_text("mine")
    run = train(kept, "train.steps=8", "compute.workers=1", "compute.zero_stage=0", deliver=True)
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert list(mine[1].parent.iterdir()) == [mine[1]]
    assert "after step 8" in (kept / "run/model/README.md").read_text()
    expected = json.loads((kept / "expected.json").read_text())
    assert [event.step for event in run.events("step")] == list(range(1, 9))
    assert run.digests[4:] == expected["digests"]
    assert [event.loss for event in run.steps[4:]] == pytest.approx(expected["losses"], abs=1e-4)
    assert (run.summary.status, run.summary.steps, list_checkpoints(run.folder)[-1].step) == ("succeeded", 8, 8)


def test_a_paused_run_goes_on_with_the_batches_decisions_and_losses_of_its_release(tmp_path):
    paused = shutil.copytree(Path(__file__).with_name("paused_1"), tmp_path / "moved")
    run = train(paused, deliver=True)
    expected = json.loads((paused / "expected.json").read_text())
    assert [event.step for event in run.events("step")] == list(range(1, 31))
    assert run.digests[13:] == expected["digests"]
    assert [event.learning_rate for event in run.steps[13:]] == pytest.approx(expected["learning_rates"], rel=1e-3)
    assert [event.loss for event in run.steps[13:]] == pytest.approx(expected["losses"], abs=1e-3)
    [last] = (event for event in run.events("eval") if event.step == 30)
    assert {name: source.loss for name, source in last.sources.items()} == pytest.approx(expected["held_out"], abs=1e-3)
    assert (run.summary.scaled_back.step, run.summary.forgetting_budget.held) == (30, True)  # That step was outside.
    answers = [json.loads(line) for line in run.folder.predictions_file.read_bytes().splitlines()]
    assert any(row["base"] != row["tuned"] for row in answers)
    assert "Answers, side by side" in run.folder.report_file.read_bytes().decode()
