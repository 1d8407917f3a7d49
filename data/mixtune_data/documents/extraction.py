"""Extracts each document once: all of a source side by side before it is read, or else one when it is needed."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from mixtune.runs.storage import Location
from mixtune_data.documents import cache
from mixtune_data.documents.document import MAX_BYTES, Document, Original, refused
from mixtune_data.documents.isolation import GAVE_UP, extract_apart, release
from mixtune_data.files.file import DataFile
from mixtune_data.files.listing import some_of
from mixtune_data.files.opening import open_plain

MAX_TASKS = 8
_ROUND_BYTES, _ROUND_FILES, _RAY_ROUND_FILES = 16 << 20, 16, 256
_SMALL_BYTES = 4 << 20
_TOO_LARGE = refused("too_large", f"The file has over {MAX_BYTES >> 20} MiB. Split it, or save it with smaller images.")

_given_up: set[Location] = set()
"""Not stored, since the cause may have been the machine."""
_entries: dict[tuple[DataFile, str], Location] = {}
"""Of the files that `extract_all` has read, so that they are not fetched and hashed again."""


class _Pending(NamedTuple):
    entry: Location
    original: Original


def document_of(file: DataFile, encoding: str) -> Document:
    if (entry := _entries.get((file, encoding))) and (document := cache.load(entry)):
        return document
    found = _look_up(file, encoding)
    return found if isinstance(found, Document) else _kept(found, extract_apart(found.original))


def extract_all(
    files: Iterable[DataFile],
    encoding: str,
    on_done: Callable[[int], None] = lambda done: None,
    *,
    on_ray: bool = False,
) -> list[str]:
    """Fills the cache for those that are documents, and returns warnings. `on_done` gets their number so far."""
    documents = [file for file in files if file.kind == "extracted"]
    _extract(documents, encoding, on_done, on_ray=on_ray)
    pages = {file.name: document_of(file, encoding).unread_pages for file in documents}
    release()
    named = [f"{name} ({some_of([*map(str, numbers)], 10)})" for name, numbers in pages.items() if numbers]
    remark = f"These pages are scanned, or hold no text that can be read: {some_of(named, 30)}."
    return [f"{remark} If they matter, run OCR on their files."] * bool(named)


def _extract(files: Sequence[DataFile], encoding: str, on_done: Callable[[int], None], *, on_ray: bool) -> None:
    """The files are read here, since other nodes may not see them, and go out in rounds, which bounds the memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    running: deque[tuple[int, list[_Pending], Future[list[Document]]]] = deque()

    def finish_one() -> None:
        done, pending, extracted = running.popleft()
        for one, document in zip(pending, extracted.result(), strict=True):
            _kept(one, document)
        on_done(done)

    with ThreadPoolExecutor(min(cores, MAX_TASKS)) as pool, ThreadPoolExecutor(2) as runner:

        def here(originals: list[Original]) -> list[Document]:
            return list(pool.map(extract_apart, originals))

        there = _on_cluster() if on_ray and sum(file.size for file in files) > _SMALL_BYTES else None
        new_bytes = 0
        for done, pending in _rounds(files, encoding, _RAY_ROUND_FILES if there else _ROUND_FILES):
            new_bytes += sum(len(one.original.content) for one in pending)
            extract = there if there and new_bytes > _SMALL_BYTES else here
            running.append((done, pending, runner.submit(extract, [one.original for one in pending])))
            if len(running) == 2:  # The second round fills the first one's last gaps.
                finish_one()
        while running:
            finish_one()


def _on_cluster() -> Callable[[list[Original]], list[Document]] | None:
    """None on one machine, where Ray Data adds no core, and its tasks take seconds and much memory to start."""
    from mixtune_data.documents import ray_extraction

    return partial(ray_extraction.on_ray_data, tasks=tasks) if (tasks := ray_extraction.tasks_for(MAX_TASKS)) else None


def _rounds(files: Iterable[DataFile], encoding: str, most: int) -> Iterator[tuple[int, list[_Pending]]]:
    pending: dict[Location, _Pending] = {}
    size = done = 0
    for done, file in enumerate(files, 1):
        if isinstance(found := _look_up(file, encoding, _entries), _Pending):
            pending[found.entry], size = found, size + len(found.original.content)
        if size >= _ROUND_BYTES or len(pending) >= most:
            yield done, list(pending.values())
            pending, size = {}, 0
    if pending:
        yield done, list(pending.values())


def _look_up(
    file: DataFile, encoding: str, entries: dict[tuple[DataFile, str], Location] | None = None
) -> Document | _Pending:
    if file.size > MAX_BYTES:
        return _TOO_LARGE
    with open_plain(file) as stream:
        content = stream.read(MAX_BYTES + 1 if file.compression else file.size)
    if len(content) > MAX_BYTES:
        return _TOO_LARGE
    original = Original(content, file.suffix, encoding)
    entry = cache.entry_for(file, original)
    if entries is not None:
        entries[file, encoding] = entry
    return GAVE_UP if entry in _given_up else cache.load(entry) or _Pending(entry, original)


def _kept(pending: _Pending, document: Document) -> Document:
    if document == GAVE_UP:
        _given_up.add(pending.entry)
    else:
        cache.store(pending.entry, document)
    return document
