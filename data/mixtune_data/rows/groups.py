"""Shuffling a source that can be swept from end to end, compressed or not.

Its slices are dealt into groups, so that each group has one from every 512th of the source. A group is then shuffled
in memory, and so is a fair sample however the files are sorted. A sweep parses nothing, and keeps the slices of the
next groups in a temporary file.
"""

import functools
import itertools
import pickle
import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from mixtune.errors import RunError
from mixtune.spec import SourceSpec
from mixtune_data.files.file import DataFile
from mixtune_data.order import permutation, seeded
from mixtune_data.rows.reading import read_slices
from mixtune_data.rows.slices import SLICE_BYTES, RowSlice

_GROUP_SLICES = 512
GROUP_BYTES = _GROUP_SLICES * SLICE_BYTES
_FIRST_SWEEP_GROUPS, _SWEEP_GROUPS = 8, 64

SliceGroup = list[tuple[int, RowSlice]]
"""Each slice with the number of its file."""


def read_groups(
    files: Sequence[DataFile], source: SourceSpec, count: int, skip: int, *seed: int | str
) -> Generator[SliceGroup, None, None]:
    """The `count` groups of a pass, but for the first `skip`. The next sweep starts when half of one is used."""
    order = permutation(count, *seed, "groups").tolist()[skip:]
    edges = [0, *range(_FIRST_SWEEP_GROUPS, len(order), _SWEEP_GROUPS), len(order)]
    sweeps = (_Sweep(files, source, count, order[low:high], seed) for low, high in itertools.pairwise(edges))
    now, coming = next(sweeps, None), None
    try:
        while now is not None:
            for place, group in enumerate(now.groups):
                if place == len(now.groups) // 2:
                    coming = next(sweeps, None)
                yield now.load(group)
            now.close()
            now, coming = coming, None
    finally:
        for sweep in filter(None, (now, coming)):
            sweep.close()


class _Sweep:
    """Reads all files on threads of its own, from the moment when it is made."""

    def __init__(
        self, files: Sequence[DataFile], source: SourceSpec, count: int, groups: list[int], seed: Sequence[int | str]
    ) -> None:
        self.groups = groups
        self._source, self._count = source, count
        self._turn = functools.cache(lambda stratum: seeded(*seed, stratum))
        self._kept: dict[int, list[tuple[int, int]]] = {group: [] for group in groups}
        """The file of each slice, and its place in the spool."""
        self._spool, self._lock = tempfile.TemporaryFile(prefix="mixtune-"), threading.Lock()  # noqa: SIM115
        self._is_closed = False
        before = [0, *itertools.accumulate(file.size for file in files)]
        self._pool = ThreadPoolExecutor(8)
        self._readers = [
            self._pool.submit(self._read, file, index, before[index] * count * _GROUP_SLICES // max(before[-1], 1))
            for index, file in enumerate(files)
        ]

    def _read(self, file: DataFile, index: int, slices_before: int) -> None:
        for number, rows in enumerate(read_slices(file, self._source), slices_before):
            if self._is_closed:
                return
            kept = self._kept.get((number + self._turn(number // self._count)) % self._count)
            if kept is not None:
                with self._lock:
                    kept.append((index, self._spool.tell()))
                    self._keep(rows)

    def _keep(self, rows: RowSlice) -> None:
        try:
            pickle.dump(rows, self._spool)
            self._spool.flush()
        except OSError as error:
            raise RunError(
                f"Shuffling {self._source.name} needs up to {2 * _SWEEP_GROUPS * GROUP_BYTES >> 20:,} MiB in "
                f"{tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR to a larger disk."
            ) from None

    def load(self, group: int) -> SliceGroup:
        for reader in self._readers:
            reader.result()
        slices = []
        for index, place in sorted(self._kept[group]):
            self._spool.seek(place)
            slices.append((index, pickle.load(self._spool)))
        return slices

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        self._spool.raw.close()
