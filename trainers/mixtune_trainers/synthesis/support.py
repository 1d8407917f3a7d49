"""Whether a passage supports an answer, as far as their words show."""

import re
import unicodedata

_FOUND, _KEPT = 0.7, 0.4
_STEM = 5
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_ASKING = {"what", "which", "when", "where", "doe", "know", "tell", "need", "pleas", "could", "would"}
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")


def is_supported(question: str, answer: str, passage: str) -> bool:
    """All numbers of the answer are the passage's, and most of the words that it adds to the question."""
    if not _numbers(answer) <= _numbers(passage):
        return False
    added = _stems(answer) - _stems(question) - {"canno"}
    if not added and re.match(r"\W*(yes|no)\b\W+\w", answer, re.IGNORECASE):
        added = _stems(answer) - {"canno"}
    return bool(added) and len(added & _stems(passage)) >= _FOUND * len(added)


def sentences_of(text: str) -> list[str]:
    """Also the lines of a list or a table."""
    return [part.strip() for part in _SENTENCE_END.split(text) if _stems(part)]


def source_of(question: str, answer: str, sentences: list[str]) -> str:
    """The sentence that has most of what the answer adds to the question."""
    added = _stems(answer) - _stems(question)
    return max(sentences, key=lambda sentence: len(added & _stems(sentence)), default="")


def is_about(question: str, text: str) -> bool:
    return not (_stems(question) - _ASKING).isdisjoint(_stems(text))


def asks_the_same(question: str, wording: str) -> bool:
    """It keeps the numbers and a good part of the words. One that only leaves words out asks something wider."""
    ours, theirs = _stems(question) - _ASKING, _stems(wording) - _ASKING
    keeps_subject = len(ours & theirs) >= _KEPT * len(ours) and not theirs < ours
    return keeps_subject and _numbers(question) == _numbers(wording)


def _numbers(text: str) -> set[str]:
    return {re.sub(r",(?=\d{3}\b)", "", number) for number in _NUMBER.findall(unicodedata.normalize("NFKC", text))}


def _stems(text: str) -> set[str]:
    """Short words are mostly grammar, unless they are codes. A script without spaces counts in pairs of signs."""
    text = unicodedata.normalize("NFKC", text)
    pairs = {run[at : at + 2] for run in _UNSPACED.findall(text) for at in range(max(len(run) - 1, 1))}
    words = re.findall(r"[^\W\d_]+", _UNSPACED.sub(" ", text))
    telling = [word for word in words if len(word) > 3 or (word.isupper() and len(word) > 1)] or words
    return pairs | _numbers(text) | {word.casefold().removesuffix("s")[:_STEM] for word in telling}
