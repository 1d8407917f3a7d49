"""From each model's answers to its scores, and its difference from the first."""

from collections.abc import Sequence

from mixtune.runs.evaluation import Score
from mixtune_trainers.metrics import catalog
from mixtune_trainers.metrics.figure import Case, Figure, interval, paired_interval


def side_by_side(metrics: list[str], labels: list[str], cases: Sequence[Sequence[Case]]) -> list[dict[str, Score]]:
    """`cases` has the same rows for each model."""
    first, *others = (catalog.score(metrics, own, labels) for own in cases)
    compared = [{name: score_of(figure, first[name]) for name, figure in own.items()} for own in others]
    return [{name: score_of(figure) for name, figure in first.items()}, *compared]


def score_of(figure: Figure, first: Figure | None = None) -> Score:
    score = Score(value=figure.value, rows=figure.rows, interval=interval(figure))
    if first is not None:
        score.difference, score.difference_interval = figure.value - first.value, paired_interval(first, figure)
    return score
