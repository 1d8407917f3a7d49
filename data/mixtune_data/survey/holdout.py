"""How many rows are kept for evaluation, and which of their examples are evaluated."""

import numpy as np

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.table import Entries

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


def at_most(entries: Entries, rows: int) -> Entries:
    """The examples of the rows with the lowest hashes, which lie all over the files."""
    return entries[np.isin(entries["content"], np.unique(entries["content"])[:rows])]


def evaluated(held_out: Entries, *, first_pieces_only: bool) -> Entries:
    """Each different row once. Of replay text only its start, or one book could outweigh all other rows."""
    if first_pieces_only:
        held_out = held_out[held_out["piece"] == 0]
    _, firsts = np.unique(held_out[["content", "piece"]], return_index=True)
    return held_out[np.sort(firsts)]
