import shutil

import pytest

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import parse_spec
from mixtune_trainers.driver.working_dir import check_places, staged


@pytest.fixture
def unpacked(tmp_path):
    root = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1f3a"
    for name in ("a.jsonl", "odd [1].jsonl", "rows/b.jsonl", "rows/deep/c.jsonl", "rows/notes.txt"):
        Location(root / name).write_bytes(name.encode())
    return root


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Location(tmp_path / "run"))


def spec_of(path):
    return parse_spec({"model": "tests/model", "sources": [{"name": "client", "path": str(path)}]})


@pytest.mark.parametrize(
    ("path", "read_as", "files"),
    [
        ("a.jsonl", "/a.jsonl", ["a.jsonl"]),
        ("odd [1].jsonl", "/odd [1].jsonl", ["odd [1].jsonl"]),
        ("rows", "", ["b.jsonl", "deep/c.jsonl", "notes.txt"]),
        ("rows/*.jsonl", "/*.jsonl", ["b.jsonl"]),
        ("r*/**/*.jsonl", "/r*/**/*.jsonl", ["rows/b.jsonl", "rows/deep/c.jsonl"]),
    ],
)
def test_what_the_spec_reads_outlives_the_working_folder(unpacked, folder, path, read_as, files):
    spec = staged(spec_of(unpacked / path), folder, new=True)
    shutil.rmtree(unpacked)
    copy = folder.location / "staged/sources-0.path"
    assert spec.paths() == {"model.path": "tests/model", "sources[0].path": f"{copy}{read_as}"}
    assert list(copy.files()) == files


def test_a_new_start_and_a_renamed_file_leave_no_old_copy(unpacked, folder):
    copy = Location(staged(spec_of(unpacked / "rows"), folder, new=True).sources[0].path)
    (unpacked / "rows/b.jsonl").write_text("ROWS/B.JSONL")
    staged(spec_of(unpacked / "rows"), folder, new=True)
    assert (copy / "b.jsonl").read_bytes() == b"ROWS/B.JSONL"
    (unpacked / "rows/b.jsonl").rename(unpacked / "rows/z.jsonl")
    staged(spec_of(unpacked / "rows"), folder, new=False)
    assert list(copy.files()) == ["deep/c.jsonl", "notes.txt", "z.jsonl"]


def test_other_paths_are_read_where_they_are(tmp_path, folder):
    spec = spec_of(tmp_path / "missing.jsonl")
    check_places(spec, folder)
    assert staged(spec, folder, new=True) == spec
    assert not folder.location.exists()


@pytest.mark.parametrize("path", ["gone.jsonl", "gone/deep/a.jsonl", "rows/*.csv"])
def test_a_file_that_ray_left_out_is_named_as_the_user_wrote_it(unpacked, folder, path):
    with pytest.raises(UserError, match=r"\.gitignore") as refusal:
        check_places(spec_of(unpacked / path), folder)
    assert str(refusal.value).startswith(f"sources[0].path: {path} is not in")


def test_an_output_in_the_working_folder_is_refused_also_through_a_link(unpacked, tmp_path):
    (tmp_path / "link").symlink_to(unpacked)
    for output in (unpacked, unpacked / "run", tmp_path / "link/run"):
        with pytest.raises(UserError, match="temporary working folder"):
            check_places(spec_of(unpacked / "a.jsonl"), RunFolder(Location(output)))
