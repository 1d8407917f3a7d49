"""A sorted stream trains like a shuffled one. The limits are scaled down, so that small files count as large."""

import gzip
import json
from collections import Counter

import pyarrow.csv
import pyarrow.parquet
import pytest
import zstandard

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.listing import list_files
from mixtune_data.rows.reading import parse_row
from mixtune_data.rows.windows import Reading
from mixtune_data.store import load_held_out
from mixtune_data.survey import sample
from tests.data.file_server import FileServer
from tests.data.jobs import Run, jsonl, write_rows

SHARES = {"ant": 0.5, "bee": 0.25, "cicada": 0.2, "dragonfly": 0.05}
COUNT = 2000
# The later labels have longer rows, so that a share of the bytes is not a share of the rows.
ROWS = [
    {"question": f'{label} {number}, "{label * 3}"\n?', "answer": label}
    for label, share in SHARES.items()
    for number in range(round(share * COUNT))
]


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    for module in ("slices", "json_files", "csv_files", "arrow_files"):
        monkeypatch.setattr(f"mixtune_data.rows.{module}.SLICE_BYTES", 256)
    monkeypatch.setattr("mixtune_data.rows.arrow_files._MEASURED_FILE_BYTES", 0)
    monkeypatch.setattr("mixtune_data.rows.groups._SWEEP_GROUPS", 2)
    monkeypatch.setattr("mixtune_data.rows.groups._FIRST_SWEEP_GROUPS", 2)
    monkeypatch.setattr("mixtune_data.rows.windows.WINDOW_ROWS", 200)
    for name, value in {
        "GROUP_BYTES": 24_000,
        "RANGE_BYTES": 400,
        "PARQUET_PART_BYTES": 1,
        "_SAMPLE_ROWS": 600,
    }.items():
        monkeypatch.setattr(sample, name, value)


def save(folder, name):
    path, text = folder / name, jsonl(ROWS).encode()
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(ROWS), path, row_group_size=40 if "groups" in name else None
        )
    elif name.endswith(".csv"):
        pyarrow.csv.write_csv(pyarrow.Table.from_pylist(ROWS), path)
    elif name == "shards":
        path.mkdir()
        for at in range(0, COUNT, 40):
            (path / f"{at}.jsonl.gz").write_bytes(gzip.compress(jsonl(ROWS[at : at + 40]).encode()))
    else:
        pack = {".gz": gzip.compress, ".zst": zstandard.compress, ".json": lambda _: json.dumps(ROWS).encode()}
        path.write_bytes(pack.get(path.suffix, bytes)(text))
    return path


def surveyed(path, **settings):
    source = SourceSpec(name="s", path=str(path), **settings)
    files = list_files(source.path, source).files
    return files, source, sample.take_sample(files, source, 0)


def assert_fair(rows, source, within):
    labels = Counter(parse_row(row.content, source)["answer"] for row in rows)
    assert {label: count / len(rows) for label, count in labels.items()} == pytest.approx(SHARES, abs=within)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(
            (name, "groups")
            for name in ("a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.json", "a.csv", "a.parquet", "shards")
        ),
        *((name, "parts") for name in ("a.jsonl", "groups.parquet", "shards")),
    ],
)
def test_a_sorted_source_is_mixed_from_its_first_rows_and_resumes_anywhere(tmp_path, monkeypatch, name, method):
    if method == "parts":
        monkeypatch.setattr(sample, "SWEPT_BYTES", 0)
    files, source, taken = surveyed(save(tmp_path, name), replay=True)
    assert taken.shuffle.method == method
    assert_fair(taken.rows, source, within=0.1)
    assert taken.total_rows == pytest.approx(COUNT, rel=0.1)

    windows = list(Reading(files, source, 7, shuffle=taken.shuffle).windows())
    rows = [row for window in windows for row in window.rows]
    assert_fair(rows[:600], source, within=0.05 if method == "groups" else 0.12)
    assert sorted(parse_row(row.content, source)["question"] for row in rows) == sorted(r["question"] for r in ROWS)

    resumed = Reading(files, source, 7, windows[5].start, taken.shuffle).windows()
    assert list(resumed) == windows[5:]
    assert next(Reading(files, source, 8, shuffle=taken.shuffle).windows()).rows != windows[0].rows


def test_a_large_stream_without_ways_in_is_swept_unless_it_is_replay(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SWEPT_BYTES", 0)
    path = save(tmp_path, "a.jsonl.zst")
    assert surveyed(path)[2].shuffle.method == "groups"
    assert "nearly in their stored order" in surveyed(path, replay=True)[2].warnings[0]


@pytest.mark.parametrize(("honours_range", "method"), [(True, "parts"), (False, "groups")])
def test_a_file_on_the_web_is_read_in_ranges_if_its_server_allows(tmp_path, monkeypatch, honours_range, method):
    monkeypatch.setattr(sample, "SWEPT_REMOTE_BYTES", 0)
    monkeypatch.setattr(sample, "RANGE_BYTES", 6000)
    save(tmp_path, "a.jsonl")
    with FileServer(tmp_path) as server:
        server.honours_range = honours_range
        _, source, taken = surveyed(f"{server.url}/a.jsonl")
    assert taken.shuffle.method == method
    assert_fair(taken.rows, source, within=0.1)


def test_a_run_trains_and_holds_out_every_label_of_a_sorted_stream(tmp_path, tiny_model):
    source = {"name": "s", "path": str(save(tmp_path, "a.jsonl.gz")), "stream": True, "holdout": 200}
    run = Run(tmp_path, tiny_model, source, train={"batch_examples": 300})
    first, second = run.batches(limit=2)

    for examples in (first.examples, load_held_out(run.folder)["s"]):
        assert {ROWS[int(example.origin.partition(":")[2]) - 1]["answer"] for example in examples} == SHARES.keys()
    assert run.batches(first.info.position, limit=1)[0].info == second.info


def test_a_broken_row_that_was_reached_by_a_seek_is_named_by_its_byte(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(sample, "SWEPT_BYTES", 0)
    path = write_rows(tmp_path / "a.jsonl", [*ROWS[:200], *[{"neither": 1}] * 100])
    with pytest.raises(UserError, match=f"At byte {len(jsonl(ROWS[:200])):,}: "):
        Run(tmp_path, tiny_model, {"name": "s", "path": path, "stream": True})
