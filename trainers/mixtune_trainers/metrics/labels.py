"""Classification: which label an answer is, accuracy, macro F1 and the confusion table."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mixtune_trainers.metrics.figure import Case, Figure, Mean, Weights
from mixtune_trainers.metrics.text import final_text, folded

_DECORATION = " .\"'`*"


class Labels:
    def __init__(self, known: Iterable[str], cases: Sequence[Case]) -> None:
        """A reference is a label even if no trained row had it."""
        self._exact = dict.fromkeys(map(final_text, [*known, *(case.reference for case in cases)]))
        self._loose: dict[str, str | None] = {}
        for label in self._exact:
            self._loose[_loosely(label)] = None if _loosely(label) in self._loose else label
        self._loose.pop("", None)

    def of(self, answer: str) -> str | None:
        """Case, quotes and a full stop do not count, unless they tell two labels apart. A sentence is no label."""
        text = final_text(answer)
        return text if text in self._exact else self._loose.get(_loosely(text))


def _loosely(text: str) -> str:
    return folded(text).rstrip(_DECORATION).lstrip(_DECORATION.replace(".", ""))


def labelled(cases: Sequence[Case], known: Iterable[str]) -> list[tuple[str, str | None]]:
    """Each row's right label, and the one that was answered."""
    labels = Labels(known, cases)
    return [(final_text(case.reference), labels.of(case.answer)) for case in cases]


def confusions(cases: Sequence[Case], known: Iterable[str]) -> Counter[tuple[str, str | None]]:
    """The confusion table: rows by their right label and the answered one, which is None for no label."""
    return Counter(labelled(cases, known))


def accuracy(cases: Sequence[Case], known: Iterable[str]) -> dict[str, Figure]:
    pairs = labelled(cases, known)
    return {
        "accuracy": Mean(right == given for right, given in pairs),
        "no_label": Mean(given is None for _, given in pairs),
    }


class MacroF1(Figure):
    """Over the labels that occur among the references or the answers. An answer that is no label is a miss."""

    def __init__(self, cases: Sequence[Case], known: Iterable[str]) -> None:
        numbers: dict[str | None, int] = {None: 0}
        pairs = [[numbers.setdefault(label, len(numbers)) for label in pair] for pair in labelled(cases, known)]
        self._right, self._given = np.array(pairs).T
        self._size, self.rows = len(numbers), len(cases)

    def weighted(self, weights: Weights) -> float:
        hits = np.bincount(self._right, weights * (self._right == self._given), self._size)[1:]
        uses = (np.bincount(self._right, weights, self._size) + np.bincount(self._given, weights, self._size))[1:]
        return float(np.mean(2 * hits[uses > 0] / uses[uses > 0]))
