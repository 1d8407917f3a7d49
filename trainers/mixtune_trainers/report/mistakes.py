"""The tuned model's mistakes on one source, arranged to be read. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mixtune.spec.metrics import TITLES
from mixtune_trainers.metrics.text import final_text
from mixtune_trainers.report.predictions import Prediction

SURE = 0.9
_CONFUSIONS, _SUSPECTS, _WORST, _LABELS_IN_A_TABLE = 10, 15, 5, 12


@dataclass(frozen=True)
class Mistakes:
    confusions: dict[tuple[str, str | None], list[Prediction]]
    """The commonest, by the right label and the answered one, which is None for no label."""
    table: dict[str, dict[str | None, int]]
    """The whole confusion table, if it has few labels."""
    suspects: list[Prediction]
    """Rows whose label is probably wrong, since the model is sure of another. The surest come first."""
    suspects_in_all: int
    worst: list[Prediction]
    """Where the answers are no labels: those with the lowest score."""


def mistakes_of(rows: Sequence[Prediction], figure: str) -> Mistakes:
    cells: dict[tuple[str, str | None], list[Prediction]] = defaultdict(list)
    for row in rows:
        if row.labels:
            cells[final_text(row.reference or ""), row.labels[1]].append(row)
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -len(cells[cell]))
    labels = sorted({label for cell in cells for label in cell if label is not None})
    table = {
        right: {given: len(cells.get((right, given), ())) for given in (*labels, None)}
        for right in (labels if len(labels) <= _LABELS_IN_A_TABLE else ())
    }
    suspects = sorted((row for row in rows if (row.confidence or 0) >= SURE), key=lambda row: -(row.confidence or 0))
    scored = [row for row in rows if figure in row.scores and not cells]
    best = 1 if figure in TITLES else max((row.scores[figure][1] for row in scored), default=0)
    worst = sorted((row for row in scored if row.scores[figure][1] < best), key=lambda row: row.scores[figure][1])
    confusions = {cell: cells[cell] for cell in wrong[:_CONFUSIONS]}
    return Mistakes(confusions, table, suspects[:_SUSPECTS], len(suspects), worst[:_WORST])
