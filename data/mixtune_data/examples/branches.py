"""A prompt and its answers as one example, in the layout of `Example.branches`."""

from collections.abc import Sequence

import numpy as np

from mixtune_data.examples.codec import MaskedIds


def branched(sides: Sequence[MaskedIds]) -> tuple[MaskedIds, list[int]] | None:
    """Of sequences that each hold the prompt and one answer. None if one has no answer, or they share no token.

    The prompt ends where they first differ or train, so each answer has the very tokens that it has alone.
    """
    if not all(side.trained.any() for side in sides):
        return None
    shared = min(int(side.trained.argmax()) for side in sides)
    for side in sides[1:]:
        differing = np.flatnonzero(side.ids[:shared] != sides[0].ids[:shared])
        shared = int(differing[0]) if len(differing) else shared
    if shared == 0:
        return None
    spans = [(sides[0], 0, shared - 1)] + [(side, shared - 1, side.trained.nonzero()[0][-1] + 1) for side in sides]
    ids = np.concatenate([side.ids[start:end] for side, start, end in spans])
    trained = np.concatenate([side.trained[start:end] for side, start, end in spans])
    return MaskedIds(ids, trained), np.cumsum([end - start for _, start, end in spans[:-1]]).tolist()
