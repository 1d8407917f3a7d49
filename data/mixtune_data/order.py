"""Seeded orders. Computed here, since a stored position must mean the same under every later version of numpy."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shuffle:
    """How a stream is shuffled. A plan stores this, and one without it has the defaults."""

    method: Literal["files", "parts", "groups"] = "files"
    """Four whole files at a time, 32 parts of files at a time, or groups of slices from all over the source."""
    groups: int = 1
    seeks: bool = False
    """Whether a part may start in the middle of a file."""


def permutation(count: int, *seed: int | str) -> NDArray[np.intp]:
    """The numbers below `count`, sorted by their SplitMix64 hashes."""
    origin = hashlib.blake2b("\0".join(map(str, seed)).encode(), digest_size=8).digest()
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(int.from_bytes(origin, "little"))
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)))
