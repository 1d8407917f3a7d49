"""mixtune deletes and overwrites only what it wrote."""

import json
import shutil
from pathlib import Path

import pytest

from mixtune.errors import UserError
from mixtune.runs import checkpoints, written
from mixtune.runs.claim import claimed
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec
from mixtune_trainers.driver.resume import Origin, write_origin
from mixtune_trainers.driver.start import check_folder, decide

SPEC = json.dumps({"model": "org/model", "sources": [{"name": "client", "path": "data/client.jsonl"}]}).encode()
FORMAT_1 = Path(__file__).parents[1] / "trainers/driver/format_1"


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def folder(request, tmp_path):
    return RunFolder(Location(tmp_path / "run" if request.param == "disk" else request.getfixturevalue("s3_bucket")))


@pytest.fixture
def kept(tmp_path):
    """A finished run from before run folders had a list of their files."""
    return RunFolder(Location(shutil.copytree(FORMAT_1, tmp_path / "kept") / "run"))


def put(folder, *names, content=b"mine"):
    for name in names:
        (folder.location / name).write_bytes(content)


def test_a_users_spec_named_like_our_file_makes_no_run_folder(folder):
    put(folder, "run.json", "spec.json", "data/client.jsonl", content=SPEC)
    assert not folder.is_ours()
    assert not folder.holds_run()
    with pytest.raises(UserError, match=r"no run folder.* data, run\.json, spec\.json"):
        check_folder(folder, "auto")


@pytest.mark.parametrize("name", ["spec.json", "summary.json", "claim.json", "events.jsonl", "written.json"])
def test_a_users_file_under_one_of_our_names_stops_a_run_folder_too(tmp_path, name):
    folder = RunFolder(Location(tmp_path))
    write_origin(folder, Origin())
    check_folder(folder, "auto")
    put(folder, name, content=SPEC)
    with pytest.raises(UserError, match=f"would overwrite {name}"):
        check_folder(folder, "auto")


def test_a_users_claim_json_is_not_taken_for_a_lapsed_claim(folder):
    put(folder, "claim.json", content=b'{"policy": 7}')
    with pytest.raises(UserError, match=r"claim\.json"), claimed(folder, print, print):
        pass
    assert folder.claim_file.read_bytes() == b'{"policy": 7}'


def test_data_that_the_user_adds_after_a_failed_start_outlives_the_next(folder):
    write_origin(folder, Origin())
    with written.replacing(folder, written.DATA):
        put(folder, "data/plan.json", "data/tokenizer/tokenizer.json", "data/sources/0/train.index", content=b"ours")
    put(folder, "data/plan.json", content=b"ours, with other paths")
    put(folder, "data/client.jsonl", "data/tokenizer/notes.txt")
    written.forget_start(folder)
    assert list(folder.data.files()) == ["client.jsonl", "tokenizer/notes.txt"]


def test_replacing_keeps_what_was_added_and_refuses_what_was_edited(folder):
    with written.replacing(folder, ["model/a", "model/README.md"]):
        put(folder, "model/a", "model/README.md", content=b"ours")
    put(folder, "model/tuned.gguf")
    with written.replacing(folder, ["model/README.md"]):
        put(folder, "model/README.md", content=b"ours")
    assert list(folder.model.files()) == ["README.md", "tuned.gguf"]
    put(folder, "model/README.md")
    with pytest.raises(UserError, match=r"overwrite model/README\.md"), written.replacing(folder, ["model/README.md"]):
        pass
    written.files_of(folder).remove("model")
    assert list(folder.model.files()) == ["README.md", "tuned.gguf"]


def test_what_a_killed_writer_left_is_ours_to_remove(tmp_path):
    folder = RunFolder(Location(tmp_path / "run"))
    with written.replacing(folder, ["model/a", "model/b"]):
        put(folder, "model/a", f"model/.{'0' * 32}.partial")
        killed = RunFolder(Location(shutil.copytree(tmp_path / "run", tmp_path / "killed")))
    written.files_of(killed).remove("model")
    assert not killed.model.exists()


def test_pruning_a_checkpoint_leaves_a_users_files_and_folders(kept):
    put(kept, "checkpoints/step-2/notes.txt", "checkpoints/step-9/manifest.json", "checkpoints/step-11")
    put(kept, "checkpoints/step-6/rank-0-0.safetensors")
    assert checkpoints.checkpoint_steps(kept) == [2, 4, 6]
    for step in (2, 4, 6, 9):
        checkpoints.delete_checkpoint(kept, step)
    assert list(kept.checkpoints.files()) == ["step-11", "step-2/notes.txt", "step-9/manifest.json"]
    assert (checkpoints.checkpoint_steps(kept), kept.checkpoint(4).exists()) == ([], False)


def test_a_folder_from_before_the_list_is_known_and_loses_only_our_files(kept):
    put(kept, "model/tuned.gguf", "model/serve.py", "data/client.jsonl")
    put(kept, "merged/config.json", "merged/model.safetensors")
    check_folder(kept, "must")
    written.forget_ending(kept)
    written.files_of(kept).remove("model", "merged", "data")
    assert [list(part.files()) for part in (kept.model, kept.data)] == [["serve.py", "tuned.gguf"], ["client.jsonl"]]
    assert len(kept.merged.files()) == 2
    assert not kept.report_file.exists()


def test_an_edited_model_card_stops_a_longer_run_before_it_trains(kept):
    with written.replacing(kept, ["model/README.md", "model/adapter_config.json"]):
        put(kept, "model/README.md", "model/adapter_config.json", content=b"ours")
    put(kept, "model/README.md")
    job = kept.location.local.parent / "job.json"
    assert decide(load_spec(job), kept).finished
    with pytest.raises(UserError, match=r"overwrite model/README\.md in"):
        decide(load_spec(job, ["train.steps=8"]), kept)
