"""Whether a passage supports an answer, as far as their words show."""

import re
import unicodedata

_FOUND = 0.7
_STEM = 5
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")


def is_supported(question: str, answer: str, passage: str) -> bool:
    """All numbers of the answer are the passage's, and most of the words that it adds to the question."""
    if not _numbers(answer) <= _numbers(passage):
        return False
    added = _stems(answer) - _stems(question)
    return bool(added) and len(added & _stems(passage)) >= _FOUND * len(added)


def overlap(one: str, other: str) -> float:
    """The share of the first text's words that the other has."""
    stems = _stems(one)
    return len(stems & _stems(other)) / max(len(stems), 1)


def keeps_numbers(question: str, wording: str) -> bool:
    return _numbers(question) == _numbers(wording)


def _numbers(text: str) -> set[str]:
    return {re.sub(r",(?=\d{3}\b)", "", number) for number in _NUMBER.findall(unicodedata.normalize("NFKC", text))}


def _stems(text: str) -> set[str]:
    """Short words are mostly grammar, unless they are codes. A script without spaces counts in pairs of signs."""
    text = unicodedata.normalize("NFKC", text)
    pairs = {run[at : at + 2] for run in _UNSPACED.findall(text) for at in range(max(len(run) - 1, 1))}
    words = re.findall(r"[^\W\d_]+", _UNSPACED.sub(" ", text))
    telling = [word for word in words if len(word) > 3 or (word.isupper() and len(word) > 1)] or words
    return pairs | _numbers(text) | {word.casefold().removesuffix("s")[:_STEM] for word in telling}
