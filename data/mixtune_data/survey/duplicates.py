"""Which rows of a source repeat an earlier one: exactly, nearly, or in their prompt alone.

Near duplicates are those of `repeats`, with the same numbers in their answers. A MinHash signature of 32 bytes a row
finds them: a row is compared only with a few that share four bytes of it, so the time grows with the rows.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtune_data.examples.codec import Codec
from mixtune_data.examples.table import ExampleTable
from mixtune_data.survey.repeats import alike, frame_of, plain_text, run_hashes

_BANDS, _BAND_BYTES = 8, 4
_LEAST_AGREEMENT = 21
"""Of 32. Texts that share 80% of their runs reach it in 98% of cases."""
_BITS = 24
_SAMPLE_ROWS, _CHUNK_TOKENS, _CHUNK_ROWS = 100, 1 << 16, 1 << 16
_FACTORS = np.random.RandomState(0).randint(1 << 31, size=_BANDS * _BAND_BYTES).astype(np.uint32) * 2 + 1


class Duplicates(NamedTuple):
    """For each row the number of an earlier one that it repeats, or -1. A row is in one of the three at most."""

    exact: NDArray[np.int32]
    near: NDArray[np.int32]
    prompt: NDArray[np.int32]


class _Text(NamedTuple):
    question: str
    answer: str
    numbers: list[str]


def exact_duplicates(table: ExampleTable) -> NDArray[np.int32]:
    return _earlier(table.entries["content"][table.entries["piece"] == 0])


def find_duplicates(table: ExampleTable, codec: Codec) -> Duplicates:
    rows, exact = _Rows(table, codec), exact_duplicates(table)
    originals = np.flatnonzero(exact < 0)
    sample = rows.texts(originals[:: max(len(originals) // _SAMPLE_ROWS, 1)].tolist())
    frame = frame_of([one.question for one in sample])
    wanted = np.ones(1 << _BITS, bool)
    wanted[run_hashes(list(frame), _BITS)[1]] = False
    signatures = np.zeros((len(originals), len(_FACTORS)), np.uint8)
    prompts = np.zeros(len(originals), np.uint64)
    for chunk in rows.chunks(originals):
        exchanges = [rows.exchange(row) for row in originals[chunk].tolist()]
        prompts[chunk] = [_hash(question) for question, _ in exchanges]
        signatures[chunk] = _signatures(rows.decoded(exchanges), wanted)
    near, prompt = np.full((2, len(exact)), -1, np.int32)
    text_of = functools.lru_cache(64)(lambda row: rows.texts([row])[0])
    for later, earlier in _candidates(signatures):
        for one, other in zip(originals[later].tolist(), originals[earlier].tolist(), strict=True):
            if near[one] < 0 and _are_alike(text_of(one), text_of(other), frame):
                near[one] = other
    same_prompt = _earlier(prompts)
    prompt[originals] = np.where((same_prompt >= 0) & (near[originals] < 0), originals[same_prompt], -1)
    return Duplicates(exact, near, prompt)


class _Rows:
    def __init__(self, table: ExampleTable, codec: Codec) -> None:
        self._table, self._codec = table, codec
        self._starts = np.append(np.flatnonzero(table.entries["piece"] == 0), len(table))

    def exchange(self, row: int) -> tuple[list[int], list[int]]:
        """Of all its pieces: the ids before the last answer, and that answer's."""
        *pieces, (question, answer) = map(self._table.exchange, range(self._starts[row], self._starts[row + 1]))
        return [token for piece in pieces for part in piece for token in part] + question, answer

    def texts(self, rows: Sequence[int]) -> list[_Text]:
        return self.decoded([*map(self.exchange, rows)])

    def decoded(self, exchanges: Sequence[tuple[list[int], list[int]]]) -> list[_Text]:
        words = self._codec.words([part for exchange in exchanges for part in exchange])
        return [
            _Text(plain_text(question), plain_text(answer), re.findall(r"-?\d+", answer))
            for question, answer in zip(words[::2], words[1::2], strict=True)
        ]

    def chunks(self, rows: NDArray[np.int64]) -> Iterator[slice]:
        tokens = np.add.reduceat(self._table.entries["tokens"], self._starts[:-1])[rows]
        parts = np.cumsum(tokens, dtype=np.int64) // _CHUNK_TOKENS
        edges = [0, *(1 + np.flatnonzero(parts[1:] != parts[:-1])).tolist(), len(rows)]
        return map(slice, edges, edges[1:])


def _hash(ids: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(np.array(ids, np.uint32).tobytes(), digest_size=8).digest(), "little")


def _earlier(values: NDArray[np.uint64]) -> NDArray[np.int32]:
    """The place of the first equal value, or -1 for that one itself."""
    _, firsts, groups = np.unique(values, return_index=True, return_inverse=True)
    earlier: NDArray[np.int32] = firsts.astype(np.int32)[groups]
    earlier[firsts] = -1
    return earlier


def _signatures(texts: Sequence[_Text], wanted: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """[texts, 32]: for each of 32 orders of the runs, a byte of the first run."""
    whole = [one.question + one.answer for one in texts]
    owners, hashes = run_hashes(whole, _BITS, wanted)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    signatures = np.zeros((len(texts), len(_FACTORS)), np.uint8)
    if len(starts):
        hashes = (hashes ^ (hashes >> 11)) * np.uint32(0x85EBCA6B) + np.uint32(1)
        hashes ^= hashes >> 15
        lowest = np.stack([np.minimum.reduceat(hashes * factor, starts) for factor in _FACTORS], axis=1)
        signatures[owners[starts]] = (lowest * np.uint32(0x9E3779B1)) >> 24
    for row in np.setdiff1d(np.arange(len(texts)), owners[starts]).tolist():  # All frame: only an equal text is near.
        signatures[row] = np.frombuffer(hashlib.sha256(whole[row].encode()).digest(), np.uint8)
    return signatures


def _candidates(signatures: NDArray[np.uint8]) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Rows with earlier ones whose signatures mostly agree: in each band, the first and the latest that share it."""
    tried = np.full((2, len(signatures)), -1, np.int32)
    for band in signatures.view(np.uint32).T:
        order = np.argsort(band, kind="stable")
        is_first = np.append(True, band[order][1:] != band[order][:-1])
        places = np.flatnonzero(~is_first)
        firsts = np.maximum.accumulate(np.where(is_first, np.arange(len(order)), 0))
        for start in range(0, len(places), _CHUNK_ROWS):
            some = places[start : start + _CHUNK_ROWS]
            for last_tried, earlier in zip(tried, (order[firsts[some]], order[some - 1]), strict=True):
                later = order[some]
                agree = (signatures[later] == signatures[earlier]).sum(axis=1) >= _LEAST_AGREEMENT
                agree &= (tried[:, later] != earlier).all(axis=0)
                last_tried[later[agree]] = earlier[agree]
                yield later[agree], earlier[agree]


def _are_alike(one: _Text, other: _Text, frame: set[str]) -> bool:
    return (
        one.numbers == other.numbers and alike(one.answer, other.answer) and alike(one.question, other.question, frame)
    )
