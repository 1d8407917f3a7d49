import hashlib

import pytest

from mixtune.errors import UserError
from mixtune.runs.checkpoints import FileRecord, ShardRecord, checkpoint_steps, list_checkpoints
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.training.messages import ShardSaved
from mixtune_trainers.training.state import TrainerState


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Location(tmp_path))


def save(checkpointer, folder, step, score=None, ranks=(0, 1)):
    for rank in ranks:
        content, name = f"weights {step} {rank}".encode(), f"rank-{rank}"
        (folder.checkpoint(step) / name).write_bytes(content)
        files = {name: FileRecord(size=len(content), sha256=hashlib.sha256(content).hexdigest())}
        state = None if rank else TrainerState(step=step, score=score)
        event = checkpointer.add(ShardSaved(step, ShardRecord(files=files, parameters={}), state, 0.1), 2, lambda: None)
    return event


def test_a_checkpoint_exists_only_once_every_rank_has_written(folder):
    checkpointer = Checkpointer(folder, 3, pytest.fail)
    assert save(checkpointer, folder, 5, ranks=[0]) is None
    assert list_checkpoints(folder) == []
    assert save(checkpointer, folder, 5, ranks=[1]).step == 5
    assert list_checkpoints(folder)[0].files.keys() == {"rank-0", "rank-1"}


@pytest.mark.parametrize(("keep", "kept"), [(1, [2, 4]), (2, [2, 3, 4]), ("all", [1, 2, 3, 4])])
def test_the_best_and_the_latest_are_kept_and_both_load(folder, keep, kept):
    for step, score in enumerate([0.9, 0.4, None, 0.7], start=1):
        save(Checkpointer(folder, keep, pytest.fail), folder, step, score)
    checkpointer = Checkpointer(folder, keep, pytest.fail)
    assert checkpoint_steps(folder) == kept
    assert (
        checkpointer.resume_point().step,
        checkpointer.selected("best").step,
        checkpointer.selected("last").step,
    ) == (4, 2, 4)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda place: (place / "rank-1").delete(), "rank-1 is missing"),
        (lambda place: (place / "rank-1").write_bytes(b"weig"), "rank-1 has 4 of 11 bytes"),
        (lambda place: (place / "rank-1").write_bytes(b"weights 9 9"), "checksum"),
        (lambda place: (place / "manifest.json").write_bytes(b'{"step"'), "never completed"),
        (lambda place: (place / "manifest.json").delete(), "never completed"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_a_notice(folder, damage, words):
    for step in (1, 2):
        save(Checkpointer(folder, 3, pytest.fail), folder, step)
    damage(folder.checkpoint(2))
    notices = []
    assert Checkpointer(folder, 3, notices.append).resume_point().step == 1
    assert len(notices) == 1
    assert "step 2" in notices[0]
    assert words in notices[0]


def test_a_damaged_best_gives_way_to_the_next_best(folder):
    for step, score in enumerate([0.5, 0.4, 0.7], start=1):
        save(Checkpointer(folder, 3, pytest.fail), folder, step, score)
    (folder.checkpoint(2) / "rank-0").delete()
    assert Checkpointer(folder, 3, print).selected("best").step == 1


def test_with_no_whole_checkpoint_nothing_is_deleted_or_silently_retrained(folder):
    save(Checkpointer(folder, 3, pytest.fail), folder, 1)
    (folder.checkpoint(1) / "rank-0").delete()
    with pytest.raises(UserError, match="No checkpoint"):
        Checkpointer(folder, 3, print).resume_point()
    assert checkpoint_steps(folder) == [1]
