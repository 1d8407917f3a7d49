"""A container that is cut short or damaged is refused, wherever that happened and however it is read."""

import gzip
import io
import json
import random
import tarfile
from contextlib import suppress

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from mixtune.errors import RunError, UserError
from mixtune.runs import tar
from mixtune.spec import SourceSpec
from mixtune_data.files.listing import list_files
from mixtune_data.rows.reading import parse_row, read_records, read_slices
from mixtune_data.rows.record import SkippedRowError
from tests.data.file_server import FileServer
from tests.data.jobs import jsonl, questions

ROWS = questions(30)
TABLE = pyarrow.Table.from_pylist(ROWS)


def written(write):
    content = io.BytesIO()
    write(content)
    return content.getvalue()


def as_arrow(new_writer):
    def write(target):
        with new_writer(target, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=4)

    return written(write)


def as_workbook(target):
    book = openpyxl.Workbook()
    for row in (ROWS[0].keys(), *(row.values() for row in ROWS)):
        book.active.append(list(row))
    book.save(target)


WITH_CHECKSUMS = {
    "rows.jsonl.gz": gzip.compress(jsonl(ROWS).encode(), mtime=0),
    "rows.jsonl.zst": zstandard.ZstdCompressor(write_checksum=True).compress(jsonl(ROWS).encode()),
    "rows.xlsx": written(as_workbook),
}
CONTAINERS = WITH_CHECKSUMS | {
    "no-checksum.jsonl.zst": zstandard.compress(jsonl(ROWS).encode()),
    "rows.parquet": written(lambda target: pyarrow.parquet.write_table(TABLE, target, row_group_size=8)),
    "file.arrow": as_arrow(pyarrow.ipc.new_file),
    "stream.arrow": as_arrow(pyarrow.ipc.new_stream),
    "array.json": json.dumps(ROWS).encode(),
    "indented-array.json": json.dumps(ROWS, indent=1).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "indented-keyed.json": json.dumps(dict(enumerate(ROWS)), indent=1).encode(),
}


def rows_of(path, *, sliced=False):
    """None if the file is refused, or has no row that can be read, which stops a job too."""
    source = SourceSpec(name="s", path=str(path))
    try:
        (file,) = list_files(source.path, source).files
        records = (
            [r for rows in read_slices(file, source) for r in rows()] if sliced else list(read_records(file, source))
        )
    except UserError:
        return None
    rows = []
    for record in records:
        with suppress(SkippedRowError):
            rows.append(parse_row(record.content, source))
    return rows or None


def cuts(content, seed):
    """Random places, the last bytes, and where a part of Arrow or a line of JSON begins."""
    starts = [at for at in range(1, len(content)) if content.startswith((b"\xff\xff\xff\xff", b"\n }"), at)]
    return [*random.Random(seed).sample(range(1, len(content)), 40), *range(len(content) - 9, len(content)), *starts]


@pytest.mark.parametrize("name", CONTAINERS)
def test_no_cut_is_read_as_a_whole_file(tmp_path, name):
    path, content = tmp_path / name, CONTAINERS[name]
    path.write_bytes(content)
    assert rows_of(path) == rows_of(path, sliced=True) == ROWS
    for cut in cuts(content, name):
        path.write_bytes(content[:cut])
        assert rows_of(path) is rows_of(path, sliced=True) is None, cut


@pytest.mark.parametrize("name", [*WITH_CHECKSUMS, "rows.parquet", "file.arrow", "stream.arrow"])
def test_a_damaged_byte_never_crashes_and_with_a_checksum_changes_no_row(tmp_path, name):
    path, rng = tmp_path / name, random.Random(name)
    for _ in range(60):
        damaged = bytearray(CONTAINERS[name])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        assert rows_of(path) in (None, ROWS) or name not in WITH_CHECKSUMS


def test_no_short_http_body_is_read_as_a_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr("mixtune_data.files.web.OUTAGE_SECONDS", 0)
    content = jsonl(ROWS).encode()
    (tmp_path / "rows.jsonl").write_bytes(content)
    with FileServer(tmp_path) as server:
        server.honours_range, server.drops = False, 10**6
        for server.drop_after in (content.index(b"\n") + 1, *cuts(content, "http")[::5]):
            with pytest.raises(RunError, match="stopped answering"):
                rows_of(f"{server.url}/rows.jsonl")


def as_tar(files, form):
    def write(target):
        with tarfile.open(fileobj=target, mode="w", format=form) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    return written(write)


def unpacked(content):
    try:
        pieces = (content[at : at + 700] for at in range(0, len(content), 700))
        return {member.name: file.read() for member, file in tar.members(pieces)}
    except tarfile.TarError:
        return None


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_archive_gives_all_its_files_or_is_refused(form):
    files = {"a.jsonl": b"a" * 512, "zeros.bin": bytes(1500), "long" * 40: b"c" * 77, "empty": b""}
    content = as_tar(files, form)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        headers, end = [member.offset for member in archive], archive.offset
    assert unpacked(content) == unpacked(content[: end + 1024]) == files
    for cut in (*range(0, end + 1024, 512), *random.Random(form).sample(range(end + 1024), 200)):
        assert unpacked(content[:cut]) is None, cut
    for at in headers:
        for damage in (b"?",) if at == headers[-1] else (b"?", bytes(512)):  # Zeros at the end are the end mark.
            assert unpacked(content[:at] + damage + content[at + len(damage) :]) is None, at
