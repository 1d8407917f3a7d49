"""What `mixtune train` says to a mistake: one plain message, exit code 2, and no worker."""

import subprocess
import sys

import pytest

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec, parse_spec
from mixtune_trainers.driver.resume import Origin, write_origin
from mixtune_trainers.driver.start import check_folder
from tests.support.local_run import LocalRun
from tests.support.runs import mixed_spec, train


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.stepz=3", "train.stepz is not a setting. Did you mean steps?"),
        ("compute.workers=500", "needs 500 x CPU"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(ray_cluster, tiny_model, tmp_path, setting, words):
    run = train(ray_cluster, mixed_spec(tmp_path, tiny_model), tmp_path / "run", setting, code=2)
    assert words in run.output.rpartition("Error: ")[2]
    assert "Traceback" not in run.output
    assert "starting" not in [event.status for event in run.events("status")]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model=./no-model", "no-model does not exist"),
        ("sources.client.path=absent.jsonl", "absent.jsonl"),
        ("sources.general.path=empty.jsonl", "general"),
    ],
)
def test_a_missing_model_or_source_is_named_before_any_worker_starts(tiny_model, tmp_path, setting, words):
    (tmp_path / "empty.jsonl").write_text("\n")
    run = LocalRun(load_spec(mixed_spec(tmp_path, tiny_model), [setting]), tmp_path / "run")
    with pytest.raises(UserError, match=words):
        run.train()
    assert "starting" not in [event.status for event in run.events("status")]


def test_data_that_was_missing_and_is_then_put_into_the_run_folder_is_trained_and_kept(tiny_model, tmp_path):
    spec = load_spec(mixed_spec(tmp_path, tiny_model), ["sources.client.path=data/client.jsonl", "train.steps=1"])
    run, rows = LocalRun(spec, tmp_path), (tmp_path / "client.jsonl").read_bytes()
    with pytest.raises(UserError, match=r"data/client\.jsonl"):
        run.train()
    (run.folder.data / "client.jsonl").write_bytes(rows)
    assert run.train().summary.steps == 1
    assert (run.folder.data / "client.jsonl").read_bytes() == rows


def test_a_worker_that_cannot_see_the_run_folder_fails_once_and_names_it(ray_cluster, tiny_model, tmp_path):
    # This path leads to another folder in each process, as a node's own disk does on a cluster.
    run = train(ray_cluster, mixed_spec(tmp_path, tiny_model), "/proc/self/cwd/run", cwd=tmp_path, code=2)
    assert "cannot see the run folder /proc/self/cwd/run" in run.output
    assert "Restarting" not in run.output


def test_a_folder_with_the_users_own_files_is_never_overwritten(tmp_path):
    folder = RunFolder(Location(tmp_path))
    (tmp_path / "notes.txt").write_text("harmless")
    check_folder(folder, "never")
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match="would overwrite its data"):
        check_folder(folder, "auto")


def test_resume_never_and_must_mean_what_they_say(tmp_path):
    folder = RunFolder(Location(tmp_path))
    with pytest.raises(UserError, match="holds no checkpoint"):
        check_folder(folder, "must")
    write_origin(folder, Origin())
    folder.write_spec(parse_spec({"model": "m", "sources": [{"name": "a", "path": "a"}]}))
    (folder.checkpoint(1) / "manifest.json").write_bytes(b"{}")
    check_folder(folder, "must")
    with pytest.raises(UserError, match="already holds a run"):
        check_folder(folder, "never")
    assert len(folder.location.files()) == 4


def test_help_imports_neither_torch_nor_ray():
    command = [sys.executable, "-X", "importtime", "-m", "mixtune", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers"}
