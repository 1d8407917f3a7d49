"""Seeded orders. Computed here, since a stored position must mean the same under every later version of numpy."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shuffle:
    """How a stream is shuffled. A plan stores this, and one without it has the defaults."""

    method: Literal["files", "parts", "groups"] = "files"
    """See `rows/groups.py` and `rows/parts.py`. Only stored plans have `files`: whole files, a row of each in turn."""
    groups: int = 1
    lanes: int = 4
    """How many files or parts are read at a time."""
    part_bytes: int = 0
    """0 keeps files whole."""


def seeded(*seed: int | str) -> int:
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, seed)).encode(), digest_size=8).digest(), "little")


def permutation(count: int, *seed: int | str) -> NDArray[np.intp]:
    """The numbers below `count`, sorted by their SplitMix64 hashes."""
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(seeded(*seed))
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)))


def spread(count: int, skip: int, *seed: int | str) -> Iterator[int]:
    """The numbers below `count` in strides of the golden ratio, so that any run of them covers the range evenly."""
    stride = next(n for n in itertools.count(count * 618_034 // 1_000_000) if math.gcd(n, count) == 1)
    first = seeded(*seed)
    return ((first + place * stride) % count for place in range(skip, count))
