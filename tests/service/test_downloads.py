import os
import random
import shutil

import pytest

from mixtune.client import ServiceError
from mixtune.client.archive import pack
from mixtune.client.downloads import require_free, unpack
from mixtune.errors import UserError
from mixtune.runs.storage import Location

FILES = {"base/weights.bin": bytes(1024), "config.json": b"{}", "n" * 120: b"a name that needs a second header"}


@pytest.fixture
def archive(tmp_path_factory):
    folder = Location(tmp_path_factory.mktemp("model"))
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return b"".join(pack(folder, folder.files()))


@pytest.fixture(params=["new", "empty"])
def target(request, tmp_path):
    if request.param == "empty":
        (tmp_path / "model").mkdir()
    return tmp_path / "model"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_an_archive_that_is_cut_or_damaged_anywhere_leaves_nothing(archive, target):
    cuts = {*range(0, len(archive), 512), *random.Random(1).sample(range(len(archive)), 40)}
    damaged = archive[:1536] + b"damage" + archive[1542:]
    for content in (damaged, *(archive[:cut] for cut in cuts)):
        with pytest.raises(ServiceError, match="cut short or damaged"):
            unpack([content], target)
        assert contents(target.parent) == {}
    unpack([archive], target)
    assert contents(target) == FILES


def test_what_a_killed_download_left_is_removed_by_the_next(archive, target, tmp_path_factory):
    as_killed = tmp_path_factory.mktemp("killed")

    def copied_midway():
        yield archive[:1000]
        shutil.copytree(target.parent, as_killed, dirs_exist_ok=True)
        with pytest.raises(UserError, match="Another download"):
            unpack([archive], target)
        yield archive[1000:]

    unpack(copied_midway(), target)
    assert contents(as_killed)
    require_free(as_killed / "model")
    unpack([archive], as_killed / "model")
    assert (os.listdir(as_killed), contents(as_killed / "model")) == (["model"], FILES)


def test_a_file_that_appears_during_the_download_is_kept(archive, target):
    def meanwhile():
        target.mkdir(exist_ok=True)
        (target / "config.json").write_text("mine")
        yield archive

    with pytest.raises(UserError, match="not an empty folder"):
        unpack(meanwhile(), target)
    assert contents(target.parent) == {"model/config.json": b"mine"}


def test_a_users_folder_with_the_name_of_the_staging_folder_is_kept(archive, tmp_path):
    (Location(tmp_path) / ".model.mixtune-download/files/notes").write_bytes(b"mine")
    with pytest.raises(UserError, match="did not write it"):
        unpack([archive], tmp_path / "model")
    assert list(contents(tmp_path).values()) == [b"mine"]
