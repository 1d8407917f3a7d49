"""Many examples in two flat arrays: the form in which they travel between tasks and rest in the run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixtune_data.batch import Counts, Example

# Both layouts are part of the run folder's format.
TOKEN = np.dtype("<u4")
"""A token's id, below three flags: it is trained, it starts a branch, and that branch is a bad answer."""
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
_TRAINED, _BRANCH, _BAD = 1 << 31, 1 << 30, 1 << 29
_ID_BITS = _BAD - 1

Entries = NDArray[Any]


def pack(
    ids: NDArray[np.int32], trained: NDArray[np.bool_], branches: Sequence[int] = (), *, good: bool = True
) -> NDArray[np.uint32]:
    packed: NDArray[np.uint32] = ids.astype(TOKEN) | trained.astype(TOKEN) * _TRAINED
    for start in branches:
        packed[start] |= _BRANCH if good else _BRANCH | _BAD
    return packed


def count(entries: Entries) -> Counts:
    return Counts(len(entries), int(entries["tokens"].sum()), int(entries["loss_tokens"].sum()))


@dataclass(frozen=True, eq=False)
class ExampleTable:
    tokens: NDArray[np.uint32]
    entries: Entries

    def __len__(self) -> int:
        return len(self.entries)

    def examples(self, indices: ArrayLike, source: str, file_names: Sequence[str]) -> list[Example]:
        """Unpacked together, since a call of numpy costs more than a short example does."""
        entries = self.entries[np.asarray(indices, np.intp)]
        starts, lengths, files, lines = (entries[field].tolist() for field in ("start", "tokens", "file", "line"))
        runs = [self.tokens[start : start + length] for start, length in zip(starts, lengths, strict=True)]
        packed = np.concatenate([np.empty(0, TOKEN), *runs])
        ids, trained, any_branch = (packed & _ID_BITS).view(np.int32), packed >= _TRAINED, (packed & _BRANCH).any()
        examples = []
        for run, (start, end), file, line in zip(runs, pairwise([0, *accumulate(lengths)]), files, lines, strict=True):
            branches = tuple((run & _BRANCH).nonzero()[0].tolist()) if any_branch else ()
            good = not (branches and run[branches[0]] & _BAD)
            origin = f"{file_names[file]}:{line}"
            examples.append(Example(source, ids[start:end], trained[start:end], origin, branches, good))
        return examples

    def exchange(self, index: int) -> tuple[list[int], list[int]]:
        """The ids before an example's last answer, and those from there on. Plain text is all question."""
        start, _, _, length, targets, *_ = self.entries[index].item()
        packed = self.tokens[start : start + length]
        ids = (packed & _ID_BITS).tolist()
        if targets == length - 1:
            return ids, []
        if len(branches := (packed & _BRANCH).nonzero()[0]):
            return ids[: branches[0] + 1], ids[branches[0] + 1 :]
        trained = packed >= _TRAINED
        first = 1 + int((trained[1:] > trained[:-1]).nonzero()[0][-1])
        return ids[:first], ids[first:]

    def bad_answers(self) -> int:
        """Of KTO's examples."""
        return int(np.count_nonzero(self.tokens & _BAD))

    def largest_id(self) -> int:
        return int((self.tokens & _ID_BITS).max(initial=0))

    def compacted(self) -> "ExampleTable":
        """A copy that holds only the tokens of its own entries."""
        parts = [self.tokens[start : start + length] for start, length in self.entries[["start", "tokens"]].tolist()]
        entries = self.entries.copy()
        entries["start"] = np.cumsum(entries["tokens"], dtype=np.uint64) - entries["tokens"]
        return ExampleTable(np.concatenate([np.empty(0, TOKEN), *parts]), entries)
