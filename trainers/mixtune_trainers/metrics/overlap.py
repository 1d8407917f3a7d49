"""How much of the reference's wording an answer has: chrF from sacreBLEU and ROUGE-L from rouge-score."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from mixtune_trainers.metrics.figure import Case, Figure, Mean, Weights
from mixtune_trainers.metrics.text import final_text

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class Chrf(Figure):
    """Of the corpus, which is no mean of its rows. From 0 to 1, where sacreBLEU prints 0 to 100."""

    def __init__(self, cases: Sequence[Case]) -> None:
        from sacrebleu.metrics.chrf import CHRF

        self._chrf, self.rows = CHRF(), len(cases)
        answers = [final_text(case.answer) for case in cases]
        references = [final_text(case.reference) for case in cases]
        # sacreBLEU's own bootstrap goes through these two methods. No public one gives the counts of a row.
        self._counts = np.array(self._chrf._extract_corpus_statistics(answers, [references]), np.float64)

    def weighted(self, weights: Weights) -> float:
        return float(self._chrf._compute_score_from_stats((weights @ self._counts).tolist()).score) / 100


def rouge_l(cases: Sequence[Case]) -> Figure:
    """The mean F-measure, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=_Words())
    return Mean(scorer.score(final_text(case.reference), final_text(case.answer))["rougeL"].fmeasure for case in cases)


class _Words:
    """The same as the library's own on ASCII. That one drops all other letters, and so scores Russian as 0."""

    def tokenize(self, text: str) -> list[str]:
        words: list[str] = []
        for kind, run in groupby(unicodedata.normalize("NFC", text).lower(), _kind):
            if kind and (letters := "".join(run)):
                words += letters if kind == "alone" else [letters]
        return words


def _kind(letter: str) -> str | None:
    if unicodedata.category(letter)[0] not in "LNM":
        return None
    return "alone" if unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS) else "in a word"
