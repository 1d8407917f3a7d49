"""Recognises a source's files by their content, so that they may move but not change."""

import hashlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mixtune.errors import UserError
from mixtune_data.files.file import DataFile
from mixtune_data.files.listing import some_of
from mixtune_data.files.opening import open_stored

_END_BYTES = 32 << 10
_SMALL_BYTES = 16 << 20
_MAX_SAMPLED_FILES = 64


def fingerprinted(files: list[DataFile], *, streamed: bool) -> list[DataFile]:
    """With digests. Of a large streamed source only the ends of some files are read; sizes stand for the rest."""
    whole = not streamed or sum(file.size for file in files) <= _SMALL_BYTES
    # Chosen by size, since names and order may change with a move.
    sizes = sorted({file.size for file in files})
    sampled = set(sizes[:: len(sizes) // (_MAX_SAMPLED_FILES + 1) + 1])

    def with_digest(file: DataFile) -> DataFile:
        return replace(file, digest=_digest(file, whole) if whole or file.size in sampled else "")

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(with_digest, files))


def _digest(file: DataFile, whole: bool) -> str:
    with open_stored(file) as stream:
        if whole or file.size <= 2 * _END_BYTES:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:32]
        head = stream.read(_END_BYTES)
        stream.seek(file.size - _END_BYTES)
        return hashlib.sha256(head + stream.read(_END_BYTES)).hexdigest()[:32]


def relocated(stored: list[DataFile], found: list[DataFile]) -> list[DataFile]:
    """The run's files, in the run's order, at the places where they are now. Refuses other content."""
    candidates: dict[tuple[int, str], list[DataFile]] = defaultdict(list)
    for file in reversed(found):
        candidates[file.size, file.digest].append(file)
    kept, lost = [], []
    for file in stored:
        if same := candidates[file.size, file.digest]:
            now = same.pop()
            kept.append(replace(file, url=now.url, archive=now.archive, member=now.member))
        else:
            lost.append(file)
    new = [file for files in candidates.values() for file in files]
    if lost or new:
        raise UserError(
            f"The data is not what the run started with: {_difference(lost, new)}. "
            "Put the earlier data back, or train into another folder."
        )
    return kept


def _difference(lost: list[DataFile], new: list[DataFile]) -> str:
    now = {file.name: file for file in new}
    if len(lost) == len(new) == 1:
        now = {lost[0].name: new[0]}
    changes = []
    for old in lost:
        if (file := now.pop(old.name, None)) is None:
            changes.append(f"{old.name} is gone")
        elif file.size != old.size:
            changes.append(f"{file.name} has {file.size:,} bytes instead of {old.size:,}")
        else:
            changes.append(f"{file.name} has other content")
    return some_of(changes + [f"{name} is new" for name in now])
