"""Which held-out rows repeat a trained row, exactly or nearly.

Texts are compared by their runs of five characters, without case, spaces and punctuation. Runs that many rows share,
such as those of a common instruction, find no match. So each run of a trained row meets at most 50 held-out rows,
and the time grows with the rows, not with their pairs.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mixtune_data.examples.codec import Codec
from mixtune_data.examples.table import ExampleTable

_RUN = 5
_ALIKE = 0.8
"""The runs that two texts share, over those that either has."""
_RARE_RUNS_FOUND, _LEAST_RARE_RUNS = 0.7, 8
_COMMON_SHARE, _MOST_HELD_OUT = 0.01, 50
_FRAME_SHARE, _FRAME_ROWS = 0.1, 100
_SAMPLE_ROWS, _CHUNK_ROWS, _CHUNK_TOKENS = 1000, 2048, 1 << 18
_IGNORED = re.compile(r"""[\s.,;:!?'"`()_\-¡¿\u2000-\u206f\u3000-\u3002]+""")


class _Texts(NamedTuple):
    questions: list[str]
    answers: list[list[int]]
    """Decoded only for the few rows whose question matches."""


def repeats(held_out: Sequence[ExampleTable], trained: Sequence[ExampleTable], codec: Codec) -> list[NDArray[np.bool_]]:
    """For each held-out example: whether its row has a trained row's key, or nearly its question and its answer."""
    if not held_out or not trained:
        return [np.zeros(len(table), bool) for table in held_out]
    texts, starts = _Texts([], []), []
    for table in held_out:
        own = _texts(table, firsts := np.flatnonzero(table.entries["piece"] == 0), codec)
        texts.questions.extend(own.questions)
        texts.answers.extend(own.answers)
        starts.append(table.entries[firsts])
    entries, search = np.concatenate(starts), _Search(texts, _sample(trained, codec), codec)
    for table in trained:
        search.found |= np.isin(entries["key"], table.entries["key"])
        for rows in _chunks(table):
            search.compare(_texts(table, rows, codec))
    return [np.isin(table.entries["content"], entries["content"][search.found]) for table in held_out]


class _Search:
    def __init__(self, held_out: _Texts, trained_sample: list[str], codec: Codec) -> None:
        self._held_out, self._codec = held_out, codec
        self.found = np.zeros(len(held_out.questions), bool)
        self._by_question: dict[str, list[int]] = {}
        for row, question in enumerate(held_out.questions):
            self._by_question.setdefault(question, []).append(row)
        self._lengths = np.array([len(question) for question in held_out.questions])
        self._bits = min(max(int(self._lengths.sum()).bit_length() + 3, 18), 24)
        runs, others = _runs(held_out.questions, self._bits), _runs(trained_sample, self._bits)
        in_held_out, in_sample = runs.sum(axis=0), others.sum(axis=0)
        common = max(4, _COMMON_SHARE * (runs.shape[0] + others.shape[0]))
        self._rare = (in_held_out > 0) & (in_held_out <= _MOST_HELD_OUT) & (in_held_out + in_sample <= common)
        rare_runs = _runs(held_out.questions, self._bits, self._rare)
        self._rows_of_run, counts = rare_runs.T.tocsr(), rare_runs.sum(axis=1)
        self._frame = frame_of(trained_sample)
        self._needed = np.where(counts >= _LEAST_RARE_RUNS, _RARE_RUNS_FOUND * counts, np.inf)

    def compare(self, trained: _Texts) -> None:
        for theirs, ours in self._candidates(trained.questions):
            if not self.found[ours] and alike(trained.questions[theirs], self._held_out.questions[ours], self._frame):
                one, other = self._codec.words([trained.answers[theirs], self._held_out.answers[ours]])
                self.found[ours] = alike(plain_text(one), plain_text(other))

    def _candidates(self, questions: list[str]) -> Iterator[tuple[int, int]]:
        for theirs, question in enumerate(questions):
            yield from ((theirs, ours) for ours in self._by_question.get(question, ())[:_MOST_HELD_OUT])
        shared = (_runs(questions, self._bits, self._rare) @ self._rows_of_run).tocoo()
        enough = shared.data >= self._needed[shared.col]
        for theirs, ours in zip(shared.row[enough].tolist(), shared.col[enough].tolist(), strict=True):
            if 0.5 * self._lengths[ours] <= len(questions[theirs]) <= 2 * self._lengths[ours]:
                yield theirs, ours


def plain_text(text: str) -> str:
    return _IGNORED.sub("", unicodedata.normalize("NFKC", text).casefold())


def frame_of(sample: Sequence[str]) -> set[str]:
    """The runs that the template and the instructions write."""
    some = sample[:: max(len(sample) // _FRAME_ROWS, 1)]
    uses = Counter(run for text in some for run in _run_set(text))
    return {run for run, rows in uses.items() if rows > max(4, _FRAME_SHARE * len(some))}


def alike(one: str, other: str, frame: Set[str] = frozenset()) -> bool:
    if one == other:
        return True
    ours, theirs = _run_set(one) - frame, _run_set(other) - frame
    return bool(ours) and len(ours & theirs) >= _ALIKE * len(ours | theirs)


def _run_set(text: str) -> set[str]:
    return {text[at : at + _RUN] for at in range(max(len(text) - _RUN, 0) + 1)}


def run_hashes(
    texts: Sequence[str], bits: int, wanted: NDArray[np.bool_] | None = None
) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    """For each run, in order: the number of its text, and its hash. `wanted` says which hashes are given."""
    points = np.frombuffer(("".join(texts) + " " * _RUN).encode("utf-32-le"), "<u4")
    lengths = np.array([len(text) for text in texts], np.int64)
    rows = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
    hashes = np.zeros(len(rows), np.uint32)
    for offset in range(_RUN):
        hashes += points[offset : offset + len(rows)]
        hashes *= np.uint32(0x9E3779B1)
    hashes >>= 32 - bits
    kept = np.ones(len(rows), bool) if wanted is None else wanted[hashes]
    kept[-(_RUN - 1) :] = False
    kept[: -(_RUN - 1)] &= rows[_RUN - 1 :] == rows[: -(_RUN - 1)]
    return rows[kept], hashes[kept]


def _runs(texts: list[str], bits: int, wanted: NDArray[np.bool_] | None = None) -> Any:
    """[texts, 2**bits]: 1 where a text has a run with that hash."""
    rows, hashes = run_hashes(texts, bits, wanted)
    return sparse.csr_array((np.ones(len(rows), bool), (rows, hashes)), shape=(len(texts), 1 << bits)).astype(np.int32)


def _texts(table: ExampleTable, rows: NDArray[Any], codec: Codec) -> _Texts:
    exchanges = [table.exchange(row) for row in rows.tolist()]
    questions = codec.words([question for question, _ in exchanges])
    return _Texts([*map(plain_text, questions)], [answer for _, answer in exchanges])


def _sample(trained: Sequence[ExampleTable], codec: Codec) -> list[str]:
    questions = []
    for table in trained:
        mean_tokens = max(int(table.entries["tokens"][:_CHUNK_ROWS].mean()), 1)
        count = min(len(table), _SAMPLE_ROWS, max(_CHUNK_TOKENS // mean_tokens, 32))
        questions += _texts(table, np.linspace(0, len(table) - 1, count).astype(int), codec).questions
    return questions


def _chunks(table: ExampleTable) -> Iterator[NDArray[Any]]:
    """The rows' first examples, so many at a time that memory does not grow with the source."""
    for start in range(0, len(table), _CHUNK_ROWS):
        entries = table.entries[start : start + _CHUNK_ROWS]
        firsts = np.flatnonzero(entries["piece"] == 0)
        parts = np.cumsum(entries["tokens"][firsts]) // _CHUNK_TOKENS
        yield from (start + firsts[parts == part] for part in np.unique(parts))
