"""Text to token ids, with the `tokenizers` library alone, so that a tokenising task starts quickly."""

import bisect
import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

ESCAPE = "\ufdd0"
"""A Unicode noncharacter. Put inside a control token's name it keeps the name from matching, and is then dropped."""

# The tokenizer needs about 200 bytes a character, so long texts go in slices, and batches are bounded.
_SLICE_CHARACTERS = 200_000
_BATCH_CHARACTERS = 150_000
_CONTEXT_CHARACTERS = 64
_WORD_END = re.compile(r"(?<=\w)(?= \w|\n)")

Span = tuple[int, int]


@dataclass(frozen=True)
class TokenizerFacts:
    """What the data needs to know besides the vocabulary. Fixed when a run starts."""

    prefix_ids: tuple[int, ...]
    """What the tokenizer puts before a text: its BOS token, or nothing."""
    eos_id: int | None
    model_stop_ids: tuple[int, ...]
    """The tokens at which the base model stops generating."""
    special_tokens: dict[str, str]
    template: str
    tool_template: str | None
    has_template: bool
    """False when `template` is the plain one that a base model is given."""
    date: str
    """What a template prints as today."""
    unknown_id: int | None = None


class Marked(NamedTuple):
    """A text and the parts of it that are trained."""

    text: str
    spans: Sequence[Span] | None
    """None for all of it."""


class MaskedIds(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def starts_with(self, prefix: tuple[int, ...]) -> bool:
        return not prefix or tuple(self.ids[: len(prefix)].tolist()) == prefix


class Escaper:
    """Turns the names of control tokens into ordinary text."""

    def __init__(self, names: Iterable[str]) -> None:
        longest_first = sorted((name for name in names if len(name.strip()) > 1), key=len, reverse=True)
        self.starts = re.compile(
            "|".join(f"{re.escape(first)}(?={rest})" for first, rest in _by_first(longest_first)) or "(?!)"
        )

    def __call__(self, text: str) -> str:
        return self.starts.sub(lambda found: found[0] + ESCAPE, text)


def _by_first(names: list[str]) -> list[tuple[str, str]]:
    """Grouped by their first character, which lets the search pass over ordinary text quickly."""
    rests: dict[str, list[str]] = {}
    for name in names:
        rests.setdefault(name[0], []).append(re.escape(name[1:]))
    return [(first, "|".join(rest)) for first, rest in rests.items()]


class Codec:
    def __init__(self, backend: bytes, facts: TokenizerFacts) -> None:
        self.facts = facts
        self._backend = backend
        self._tokenizer = _bare(Tokenizer.from_buffer(backend))
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        self.escape = Escaper(self.special)
        self.size: int = self._tokenizer.get_vocab_size()

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def words(self, sequences: list[list[int]]) -> list[str]:
        """Without the control tokens."""
        return list(self._tokenizer.decode_batch(sequences, skip_special_tokens=True))

    def encode(self, texts: Sequence[Marked]) -> list[MaskedIds]:
        """Adds no tokens of its own. A token is trained when any of its characters is."""
        results: dict[int, MaskedIds] = {}
        batches: dict[bool, list[int]] = {True: [], False: []}
        size = 0
        for index, marked in enumerate(texts):
            if len(marked.text) > _SLICE_CHARACTERS or ESCAPE in marked.text:
                results[index] = self._encode_in_slices(marked)
            else:
                batches[marked.spans is None].append(index)
                size += len(marked.text)
            if size > _BATCH_CHARACTERS or index == len(texts) - 1:
                for whole, indexes in batches.items():
                    results.update(zip(indexes, self._encode_batch([texts[at] for at in indexes], whole), strict=True))
                batches, size = {True: [], False: []}, 0
        return [results[index] for index in range(len(texts))]

    def _encode_batch(self, texts: list[Marked], whole: bool) -> list[MaskedIds]:
        encode = self._tokenizer.encode_batch_fast if whole else self._tokenizer.encode_batch
        encodings = encode([marked.text for marked in texts], add_special_tokens=False)
        return [
            _tokens(encoding.ids, [] if whole else encoding.offsets, marked.spans)
            for encoding, marked in zip(encodings, texts, strict=True)
        ]

    def _encode_in_slices(self, marked: Marked) -> MaskedIds:
        """Each slice ends with a word, and is encoded after the text before it: the ids are those of the whole."""
        text = marked.text
        tokenizer = self._escaping_tokenizer if ESCAPE in text else self._tokenizer
        parts, start, all_spans = [], 0, sorted(marked.spans or ())
        while start < len(text):
            cut = _WORD_END.search(text, start + _SLICE_CHARACTERS, start + 2 * _SLICE_CHARACTERS)
            end = cut.start() if cut else start + 2 * _SLICE_CHARACTERS
            origin = max(start - _CONTEXT_CHARACTERS, 0)
            encoding = tokenizer.encode(text[origin:end], add_special_tokens=False)
            offsets = encoding.offsets
            first = bisect.bisect_right(offsets, start - origin, key=_end) if start else 0
            near = all_spans[bisect.bisect_right(all_spans, origin, key=_end) : bisect.bisect_left(all_spans, (end,))]
            spans = None if marked.spans is None else [(low - origin, high - origin) for low, high in near]
            parts.append(_tokens(encoding.ids[first:], offsets[first:], spans))
            start = end
        return MaskedIds(np.concatenate([part.ids for part in parts]), np.concatenate([part.trained for part in parts]))

    @functools.cached_property
    def _escaping_tokenizer(self) -> Tokenizer:
        """Matches added tokens first and drops `ESCAPE` after, so an escaped name is encoded like any other text."""
        config = json.loads(self._backend)
        drop = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        config["normalizer"] = {"type": "Sequence", "normalizers": [drop, *filter(None, [config["normalizer"]])]}
        for token in config["added_tokens"]:
            token["normalized"] = False
        if config["model"]["type"] == "Unigram":  # its vocabulary would match a control token's name by itself
            inside_names = {"Regex": self.escape.starts.pattern}
            split = {"type": "Split", "pattern": inside_names, "behavior": "MergedWithPrevious", "invert": False}
            steps = [*filter(None, [config["pre_tokenizer"]]), split]
            config["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        return _bare(Tokenizer.from_str(json.dumps(config)))


def _bare(tokenizer: Tokenizer) -> Tokenizer:
    """Without padding, truncation, or the post-processor that trims spaces out of offsets."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    return tokenizer


def _end(offset: Span) -> int:
    return offset[1]


def _tokens(ids: list[int], offsets: list[Span], spans: Sequence[Span] | None) -> MaskedIds:
    trained = np.full(len(ids), spans is None)
    for start, end in spans or ():
        trained[bisect.bisect_right(offsets, start, key=_end) : bisect.bisect_left(offsets, (end,))] = True
    return MaskedIds(np.array(ids, dtype=np.int32), trained)
