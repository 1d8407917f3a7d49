"""Fits a row's tokens into `max_length`: by splitting, by cutting either end, or not at all."""

import numpy as np

from mixtune_data.examples.codec import Tokens


def fit(row: Tokens, length: int, overflow: str, overlap: float, prefix: int) -> list[Tokens]:
    """The pieces that have something to train. The row's first `prefix` tokens (its BOS) start each of them."""
    total = len(row.ids)
    prefix = min(prefix, length - 1)
    if total <= length or overflow == "truncate":
        starts = [prefix]
    elif overflow == "truncate_left":
        starts = [total - (length - prefix)]
    elif overflow == "split":
        starts = _split_starts(total, length, overlap, prefix)
    else:
        starts = []
    pieces = [_piece(row, prefix, start, length) for start in starts]
    return [piece for piece in pieces if piece.trained.any()]


def _split_starts(total: int, length: int, overlap: float, prefix: int) -> list[int]:
    """Nothing predicts a piece's first token. So without a BOS, pieces share one token, and each is still trained."""
    body = length - prefix
    shared = max(round(overlap * length), 0 if prefix else 1)
    stride = max(body - shared, 1)
    return list(range(prefix, total - body + stride, stride))


def _piece(row: Tokens, prefix: int, start: int, length: int) -> Tokens:
    body = slice(start, start + length - prefix)
    if start == prefix:
        ids, trained = row.ids[:length], row.trained[:length].copy()
    else:
        ids = np.concatenate([row.ids[:prefix], row.ids[body]])
        trained = np.concatenate([row.trained[:prefix], row.trained[body]])
    trained[: max(prefix, 1)] = False
    return Tokens(ids, trained)
