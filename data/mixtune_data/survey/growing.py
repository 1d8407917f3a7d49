"""`wait_for_rows`: files that are still being written."""

import time
from collections.abc import Callable
from dataclasses import replace

from mixtune.errors import UserError
from mixtune.runs.confinement import require_allowed
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.files.listing import Listing, list_files
from mixtune_data.files.opening import open_stored
from mixtune_data.rows.reading import parse_row, read_records
from mixtune_data.rows.record import MAX_ROW_BYTES, SkippedRowError

POLL_SECONDS = 2.0


def wait_for_rows(source: SourceSpec, wanted: int, on_progress: Callable[[str], None]) -> Listing:
    """The files, each with the size that holds its complete rows at the moment when there are enough."""
    require_allowed(source.path)
    counted: dict[DataFile, int] = {}
    while True:
        try:
            listing = complete_part(list_files(source.path, source), source)
            counted = {file: counted.get(file) or _count(file, source, wanted) for file in listing.files}
            if (rows := sum(counted.values())) >= wanted:
                return listing
            state = f"it has {rows:,}"
        except UserError as error:  # not there yet, or caught in the middle of a write
            state = str(error).rstrip(".")
        on_progress(f"Waiting for {wanted:,} rows in {source.name}: {state}")
        time.sleep(POLL_SECONDS)


def complete_part(listing: Listing, source: SourceSpec) -> Listing:
    return replace(listing, files=[_without_partial_row(file, source) for file in listing.files])


def _count(file: DataFile, source: SourceSpec, enough: int) -> int:
    rows = 0
    for rows, _ in enumerate(read_records(file, source), 1):
        if rows >= enough:
            break
    return rows


def _without_partial_row(file: DataFile, source: SourceSpec) -> DataFile:
    """A last line without its line break is complete only if it is JSON that parses."""
    if file.compression or file.kind not in ("json", "table") or "\n".encode(source.encoding)[-2:].count(0):
        return file
    tail, in_quotes = b"", False
    with open_stored(file) as stream:
        end = at = 0
        if file.kind == "json":
            end = at = stream.seek(max(file.size - MAX_ROW_BYTES, 0))
        while line := stream.readline(MAX_ROW_BYTES):
            at += len(line)
            in_quotes ^= file.kind == "table" and line.count(b'"') % 2 == 1
            end, tail = (at, b"") if line.endswith(b"\n") and not in_quotes else (end, line)
    return file if file.kind == "json" and _is_whole(tail, source) else replace(file, size=end)


def _is_whole(line: bytes, source: SourceSpec) -> bool:
    try:
        return line.strip() == b"]" or bool(parse_row(line, source))
    except SkippedRowError:
        return False


def as_pinned(found: list[DataFile], pinned: list[DataFile]) -> list[DataFile]:
    """The files cut back to what the run read of them. Rows and files that came later are left out."""
    by_name = {file.name: file for file in found} if len(found) > 1 else {pinned[0].name: found[0]}
    return [replace(now, size=min(now.size, then.size)) for then in pinned if (now := by_name.get(then.name))]
