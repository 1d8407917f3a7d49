"""Takes in a source's examples as they are made. They go to disk, so memory does not grow with the source."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from mixtune_data.balance import common_beginning
from mixtune_data.batch import Counts, Example
from mixtune_data.examples.table import ENTRY, TOKEN, Entries, ExampleTable, count
from mixtune_data.examples.tally import Tally

_CHUNK_ENTRIES = 1 << 16
_COMPARED_EXAMPLES = 32


@dataclass(frozen=True)
class Partition:
    train: Counts
    held_out: Entries
    longest: int
    typical_length: float


class Scan:
    def __init__(self, stem: Path, source: str, file_names: list[str], samples: int) -> None:
        self.tokens_file, self.index_file = stem.with_suffix(".tokens"), stem.with_suffix(".index")
        self.tokens_file.write_bytes(b"")
        self._all_file = stem.with_suffix(".all")
        self._all_file.write_bytes(b"")
        self._places_file = stem.with_suffix(".places")
        self._places_file.write_bytes(b"")
        self._source, self.file_names, self._wanted_samples = source, file_names, samples
        self.tally, self.counts, self.largest_id = Tally(), Counts(), 0
        self.samples: list[Example] = []
        """The first example of each of the first rows."""

    def add(self, table: ExampleTable, tally: Tally, kept: list[int]) -> None:
        with self._places_file.open("ab") as places:
            places.write((np.array(kept, np.int64) + self.tally.rows_read).tobytes())
        firsts = np.flatnonzero(table.entries["piece"] == 0)[: self._wanted_samples - len(self.samples)]
        self.samples += table.examples(firsts, self._source, self.file_names)
        entries = table.entries.copy()
        entries["start"] += self.counts.tokens
        with self.tokens_file.open("ab") as tokens, self._all_file.open("ab") as index_file:
            tokens.write(table.tokens.tobytes())
            index_file.write(entries.tobytes())
        self.tally.add(tally)
        self.largest_id = max(self.largest_id, table.largest_id())
        self.counts += count(entries)

    def chunks(self) -> Iterator[Entries]:
        with self._all_file.open("rb") as file:
            while len(chunk := np.fromfile(file, ENTRY, _CHUNK_ENTRIES)):
                yield chunk

    def entries(self) -> Entries:
        return np.fromfile(self._all_file, ENTRY)

    def places(self) -> NDArray[np.int64]:
        """For each kept row, how many rows were read before it."""
        return np.fromfile(self._places_file, np.int64)

    def distinct(self, column: str, lowest: int = 0) -> tuple[int, NDArray[np.uint64]]:
        """How many different hashes the rows have, and the lowest of them. Takes 9 bytes a row."""
        hashes, filled = np.empty(self.tally.rows_kept, np.uint64), 0
        for chunk in self.chunks():
            firsts = chunk[column][chunk["piece"] == 0]
            hashes[filled : filled + len(firsts)] = firsts
            filled += len(firsts)
        hashes.sort()
        is_new = np.ones(len(hashes), bool)
        np.not_equal(hashes[1:], hashes[:-1], out=is_new[1:])
        end = lowest
        while np.count_nonzero(is_new[:end]) < lowest and end < len(hashes):
            end *= 2
        return int(np.count_nonzero(is_new)), hashes[:end][is_new[:end]][:lowest]

    def partition(self, held_out_keys: NDArray[np.uint64]) -> Partition:
        """Writes the index of the examples that train."""
        train, held_out, longest, squares = Counts(), [np.empty(0, ENTRY)], 0, 0.0
        with self.index_file.open("wb") as file:
            for chunk in self.chunks():
                is_held = np.isin(chunk["key"], held_out_keys)
                held_out.append(chunk[is_held])
                file.write(chunk[~is_held].tobytes())
                train += count(chunk[~is_held])
                longest = max(longest, int(chunk["tokens"].max()))
                squares += float(np.square(chunk["tokens"], dtype=np.float64).sum())
        return Partition(train, np.concatenate(held_out), longest, squares / max(self.counts.tokens, 1))

    def shared_tokens(self) -> int:
        """The usual beginning that neighbours have in common, in a sample that is sorted as a pack is."""
        table = self.everything()
        spread = range(0, len(table), -(-len(table) // _COMPARED_EXAMPLES))
        examples = table.examples(spread, self._source, self.file_names)
        prompts = sorted((one.input_ids[: one.loss_mask.argmax()] for one in examples), key=np.ndarray.tobytes)
        return median_low(list(starmap(common_beginning, pairwise(prompts))) or [0])

    def everything(self) -> ExampleTable:
        """Mapped, not read."""
        return self._mapped(self._all_file)

    def trained(self) -> ExampleTable:
        """What `partition` left to train, of which there must be some."""
        return self._mapped(self.index_file)

    def _mapped(self, index_file: Path) -> ExampleTable:
        tokens, entries = np.memmap(self.tokens_file, TOKEN, "r"), np.memmap(index_file, ENTRY, "r")
        return ExampleTable(np.asarray(tokens), np.asarray(entries))

    def table(self, entries: Entries) -> ExampleTable:
        """These examples, in memory."""
        return ExampleTable(self.everything().tokens, entries).compacted()
