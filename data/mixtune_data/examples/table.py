"""Many examples in two flat arrays: the form in which they travel between tasks and rest in the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtune_data.batch import Counts, Example

# Both layouts are part of the run folder's format.
TOKEN = np.dtype("<u4")
"""A token's id, with the top bit set where it is trained."""
ENTRY = np.dtype(
    [
        ("start", "<u8"),  # of the example's tokens
        ("key", "<u8"),  # the hash that decides whether its row is held out
        ("content", "<u8"),  # the hash of its whole row
        ("tokens", "<u4"),
        ("loss_tokens", "<u4"),
        ("file", "<u4"),
        ("line", "<u4"),
        ("piece", "<u4"),  # 0 for a row's first example
    ]
)
_TRAINED_BIT = 31
_ID_BITS = (1 << _TRAINED_BIT) - 1

Entries = NDArray[Any]


def pack(ids: NDArray[np.int32], trained: NDArray[np.bool_]) -> NDArray[np.uint32]:
    return (ids.astype(TOKEN) | (trained.astype(TOKEN) << _TRAINED_BIT)).astype(TOKEN, copy=False)


def count(entries: Entries) -> Counts:
    return Counts(len(entries), int(entries["tokens"].sum()), int(entries["loss_tokens"].sum()))


@dataclass(frozen=True, eq=False)
class ExampleTable:
    tokens: NDArray[np.uint32]
    entries: Entries

    def __len__(self) -> int:
        return len(self.entries)

    def example(self, index: int, source: str, file_names: Sequence[str]) -> Example:
        start, _, _, length, _, file, line, _ = self.entries[index].item()
        packed = np.asarray(self.tokens[start : start + length])
        ids = (packed & _ID_BITS).astype(np.int32)
        return Example(source, ids, (packed >> _TRAINED_BIT).astype(np.bool_), f"{file_names[file]}:{line}")

    def largest_id(self) -> int:
        return int((self.tokens & _ID_BITS).max(initial=0))

    def compacted(self) -> "ExampleTable":
        """A copy that holds only the tokens of its own entries."""
        parts = [self.tokens[start : start + length] for start, length in self.entries[["start", "tokens"]].tolist()]
        entries = self.entries.copy()
        entries["start"] = np.cumsum(entries["tokens"], dtype=np.uint64) - entries["tokens"]
        return ExampleTable(np.concatenate([np.empty(0, TOKEN), *parts]), entries)
