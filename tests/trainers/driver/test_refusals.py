"""What `mixtune train` says to a mistake: one plain message, exit code 2, and no worker."""

import subprocess
import sys

import pytest

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import parse_spec
from mixtune_trainers.driver.resume import Origin, write_origin
from mixtune_trainers.driver.start import check_folder
from tests.support.runs import mixed_spec, train


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.stepz=3", "train.stepz is not a setting. Did you mean steps?"),
        ("model=./no-model", "no-model does not exist"),
        ("sources.client.path=absent.jsonl", "absent.jsonl"),
        pytest.param("sources.general.path=empty.jsonl", "general", marks=pytest.mark.slow),
        ("compute.workers=500", "needs 500 x CPU"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(ray_cluster, tiny_model, tmp_path, setting, words):
    (tmp_path / "empty.jsonl").write_text("\n")
    run = train(ray_cluster, mixed_spec(tmp_path, tiny_model), tmp_path / "run", setting, code=2)
    assert words in run.output.rpartition("Error: ")[2]
    assert "Traceback" not in run.output
    assert "starting" not in [event.status for event in run.events("status")]


@pytest.mark.slow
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
