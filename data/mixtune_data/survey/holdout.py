"""How many rows are kept for evaluation, and which of their examples are evaluated."""

import numpy as np
from numpy.typing import NDArray

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.table import Entries, ExampleTable

DEFAULT_SHARE = 0.1
MIN_ROWS = 10
MAX_DEFAULT_ROWS = 256
MAX_DEFAULT_TOKENS = 256_000
MAX_STREAMED_ROWS = 100_000
_ROWS_AT_ANY_COST = 32


def rows_to_hold_out(
    source: SourceSpec, distinct_rows: int, affordable_rows: float, *, watched: bool, steers: bool = False
) -> int:
    """`affordable_rows` is how many can be evaluated at a cost that is small beside training.

    A source that `steers` a forgetting budget gets twice the default, since only half of its rows judge.
    """
    if source.eval_path is not None or source.holdout == 0:
        return 0
    if source.holdout is None:
        cap = min(MAX_DEFAULT_ROWS, max(_ROWS_AT_ANY_COST, int(affordable_rows)))
        sets = 2 if steers else 1
        if watched:
            return min(distinct_rows, sets * cap)
        return sets * min(round(DEFAULT_SHARE * distinct_rows), cap) if distinct_rows >= MIN_ROWS else 0
    wanted = source.holdout if isinstance(source.holdout, int) else max(1, round(source.holdout * distinct_rows))
    if wanted >= distinct_rows and not watched:
        raise UserError(
            f"holdout ({source.holdout:g}) leaves nothing to train: the source has {distinct_rows:,} different rows or "
            "questions. Lower it, or set it to 0."
        )
    return min(wanted, distinct_rows)


def label_numbers(table: ExampleTable) -> NDArray[np.int32]:
    """For each row, a number that stands for its answer."""
    numbers: dict[tuple[int, ...], int] = {}
    answers = (tuple(table.exchange(int(row))[1]) for row in np.flatnonzero(table.entries["piece"] == 0))
    return np.fromiter((numbers.setdefault(answer, len(numbers)) for answer in answers), np.int32)


def from_every_label(keys: NDArray[np.uint64], labels: NDArray[np.int32], wanted: int) -> NDArray[np.uint64]:
    """One question of each label, and then in proportion. A label's last question stays in training."""
    keys, firsts = np.unique(keys, return_index=True)
    by_label = np.argsort(labels[firsts], kind="stable")
    keys, labels = keys[by_label], labels[firsts][by_label]
    ranks, sizes = np.arange(len(keys)) - np.searchsorted(labels, labels), np.bincount(labels)[labels]
    order = np.lexsort((keys, -sizes, ranks / sizes))
    return np.sort(keys[order[(ranks + 1 < sizes)[order]][:wanted]])


def whole_groups(keys: NDArray[np.uint64], labels: NDArray[np.int32], wanted: int) -> NDArray[np.uint64]:
    """Groups with about `wanted` rows in all, first those that bring a new label. No label leaves training."""
    order = np.argsort(keys, kind="stable")
    groups, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    labels, left = labels[order], np.bincount(labels)
    missing = left > 1
    taken: set[int] = set()
    rows = 0

    def take(group: int, *, for_a_label: bool) -> None:
        nonlocal rows
        own, counts = np.unique(labels[starts[group] :][: sizes[group]], return_counts=True)
        if group not in taken and (left[own] > counts).all() and (missing[own].any() or not for_a_label):
            taken.add(group)
            left[own] -= counts
            missing[own] = False
            rows += sizes[group]

    for for_a_label in (True, False):
        for group in range(len(groups)):
            if rows >= (2 * wanted if for_a_label else wanted) or (for_a_label and not missing.any()):
                break
            if rows + sizes[group] <= 2 * wanted:
                take(group, for_a_label=for_a_label)
    if wanted and not taken:
        take(int(sizes.argmin()), for_a_label=False)
    if wanted and not taken:
        raise UserError(
            f"No group of the {len(groups):,} can be held out and leave every kind of answer to train. Name another "
            "column in group_by, or give an eval_path."
        )
    return groups[sorted(taken)]


def at_most(entries: Entries, rows: int) -> Entries:
    """The examples of the rows with the lowest hashes, which lie all over the files."""
    return entries[np.isin(entries["content"], np.unique(entries["content"])[:rows])]


def with_every_label(sample: Entries, table: ExampleTable) -> Entries:
    """The sample, and the row with the lowest hash of each label that it lacks."""
    contents, labels = table.entries["content"][table.entries["piece"] == 0], label_numbers(table)
    order = np.argsort(contents, kind="stable")
    lowest = contents[order][np.unique(labels[order], return_index=True)[1]]
    return table.entries[np.isin(table.entries["content"], np.concatenate([sample["content"], lowest]))]


def evaluated(held_out: Entries, *, first_pieces_only: bool) -> Entries:
    """Each different row once. Of replay text only its start, or one book could outweigh all other rows."""
    if first_pieces_only:
        held_out = held_out[held_out["piece"] == 0]
    _, firsts = np.unique(held_out[["content", "piece"]], return_index=True)
    return held_out[np.sort(firsts)]
