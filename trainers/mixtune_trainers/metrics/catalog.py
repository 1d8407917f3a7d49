"""From the names in a spec to figures."""

from collections.abc import Iterable, Sequence

from mixtune.spec.metrics import TITLES, figures_of
from mixtune_trainers.metrics import json_answer, labels, overlap, own, tool_calls
from mixtune_trainers.metrics.figure import Case, Figure, Mean
from mixtune_trainers.metrics.number import has_right_number
from mixtune_trainers.metrics.text import is_exact_match

__all__ = ["TITLES", "score"]


def score(
    names: Iterable[str], cases: Sequence[Case], known_labels: Sequence[str] = (), *, sent: bool = False
) -> dict[str, Figure]:
    """`judge` is left out, since it takes two models' answers. For `sent`, see `own.load`."""
    figures: dict[str, Figure] = {}
    for name in names if cases else ():
        match name:
            case "accuracy":
                figures |= labels.accuracy(cases, known_labels)
            case "macro_f1":
                figures[name] = labels.MacroF1(cases, known_labels)
            case "exact_match":
                figures[name] = Mean(is_exact_match(case.reference, case.answer) for case in cases)
            case "number":
                figures[name] = Mean(has_right_number(case.reference, case.answer) for case in cases)
            case "json":
                figures |= json_answer.score(cases)
            case "tool_call":
                figures |= tool_calls.score(cases)
            case "chrf":
                figures[name] = overlap.Chrf(cases)
            case "rouge_l":
                figures[name] = overlap.rouge_l(cases)
            case "judge":
                pass
            case _:
                figures[figures_of(name)[0]] = Mean(map(own.load(name, sent=sent), cases))
    return figures
