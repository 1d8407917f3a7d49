"""A source's metrics, from the answers of the base model and of the delivered one."""

from collections.abc import Callable, Sequence

from mixtune.errors import UserError
from mixtune.runs.summary import Metric, SourceSummary
from mixtune_data.plan import SourcePlan
from mixtune_trainers.metrics import catalog
from mixtune_trainers.metrics.figure import Case, Mean
from mixtune_trainers.metrics.judge import Judgement
from mixtune_trainers.metrics.labels import labelled
from mixtune_trainers.report.predictions import Prediction
from mixtune_trainers.report.rows import compared


def with_scores(
    summary: SourceSummary,
    source: SourcePlan,
    rows: Sequence[Prediction],
    sampled_from: int | None,
    judge: Callable[[list[Case], list[Case]], Judgement] | None,
    warn: Callable[[str], None],
) -> SourceSummary:
    """Each of `rows` gains its own scores and labels. A metric that fails is a warning."""
    metrics: dict[str, Metric] = {}
    clean_metrics: dict[str, Metric] = {}
    clean = [row for row in rows if not row.repeat]
    for name in source.metrics:
        try:
            if name == "judge" and judge:
                metrics |= _judged(judge(*_cases(clean)), clean, warn)
            metrics |= _scored(name, rows, source.labels)
            clean_metrics |= _scored(name, clean, source.labels) if len(clean) < len(rows) else {}
        except UserError as error:
            warn(str(error))
    for metric in metrics.values():
        metric.sampled_from = sampled_from or (len(rows) if metric.rows < len(rows) else None)
    if {"accuracy", "macro_f1"} & set(source.metrics):
        for row, was, now in zip(rows, *(labelled(cases, source.labels) for cases in _cases(rows)), strict=True):
            row.labels = was[1], now[1]
    cut_off = sum(row.cut_off[0] for row in rows), sum(row.cut_off[1] for row in rows)
    figures = {"metrics": metrics, "metrics_without_repeats": clean_metrics, "answers_cut_off": cut_off}
    return summary.model_copy(update=figures) if rows else summary


def _scored(name: str, rows: Sequence[Prediction], labels: Sequence[str]) -> dict[str, Metric]:
    before, after = (catalog.score([name], cases, labels) for cases in _cases(rows))
    for key, now in after.items():
        if isinstance(now, Mean) and isinstance(was := before[key], Mean):
            for row, pair in zip(rows, zip(was.values.tolist(), now.values.tolist(), strict=True), strict=True):
                row.scores[key] = pair
    return {key: compared(before[key], after[key]) for key in after}


def _judged(judgement: Judgement, rows: Sequence[Prediction], warn: Callable[[str], None]) -> dict[str, Metric]:
    """The base model ties with itself, and so scores a half."""
    if judgement.trouble:
        warn(judgement.trouble)
    for row, score in zip(rows, judgement.scores, strict=False):
        if score is not None:
            row.scores["judge"] = (0.5, score)
    wins = judgement.wins
    return {"judge": compared(Mean([0.5] * wins.rows), wins)} if wins.rows else {}


def _cases(rows: Sequence[Prediction]) -> tuple[list[Case], list[Case]]:
    base = [Case(row.prompt, row.reference or "", row.base) for row in rows]
    return base, [Case(row.prompt, row.reference or "", row.tuned) for row in rows]
