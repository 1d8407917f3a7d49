"""`report.html`: one file without scripts or links, in which all that users and models wrote is text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePosixPath

import jinja2

from mixtune.runs.summary import Metric, Summary
from mixtune.spec import JobSpec
from mixtune.spec.keys import flatten
from mixtune.spec.metrics import heading, shown, shown_interval
from mixtune_trainers.answers.questions import SHORT_CHARACTERS, Wording
from mixtune_trainers.report.history import RunHistory, mix_chart, trade_chart
from mixtune_trainers.report.mistakes import SURE, Mistakes, mistakes_of
from mixtune_trainers.report.predictions import Prediction
from mixtune_trainers.report.preferences import LABELS
from mixtune_trainers.report.rows import Row
from mixtune_trainers.report.task import task_metrics
from mixtune_trainers.report.verdict import percent
from mixtune_trainers.self_replay.changes import Change

_EXTREME_ROWS, _DEFAULT_ANSWERS = 4, 4
_SECTIONS_SHOWN = ("seed", "mix", "self_replay", "tune", "train", "eval", "compute")
_LORA_ONLY = ("tune.rank", "tune.alpha", "tune.dropout", "tune.dora", "tune.targets")


@dataclass(frozen=True)
class ReportPage:
    spec: JobSpec
    summary: Summary
    history: RunHistory
    rows: Mapping[str, Sequence[Row]]
    wording: Wording
    predictions: Sequence[Prediction]
    left_out: str | None
    changes: Sequence[Change] = ()

    def html(self) -> str:
        loader = jinja2.PackageLoader("mixtune_trainers.report", ".")
        environment = jinja2.Environment(
            loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
        )
        environment.globals.update(shown=shown, shown_interval=shown_interval, sure=SURE)
        environment.filters.update(heading=heading)
        environment.filters.update(
            percent=percent, file=_file_name, duration=_duration, start=_start, end=_end, model_name=_model_name
        )
        rows = [row for source in self.rows.values() for row in source if math.isfinite(row.gain)]
        rows.sort(key=lambda row: row.gain)
        asked = [prediction for prediction in self.predictions if prediction.source is None]
        return environment.get_template("report.html.jinja").render(
            vars(self),
            tasks=self._tasks(),
            trade_chart=trade_chart(self.history, self.summary),
            mix_chart=mix_chart(self.history, self.summary),
            answers=asked or self.predictions[:_DEFAULT_ANSWERS],
            gained=[row for row in reversed(rows[-_EXTREME_ROWS:]) if row.gain > 0],
            lost=[row for row in rows[:_EXTREME_ROWS] if row.gain < 0],
            for_all_rows=settings_for_all_rows(self.spec, self.summary),
            labels=LABELS,
            settings=_settings(self.spec),
            short_characters=SHORT_CHARACTERS,
        )

    def _tasks(self) -> dict[str, tuple[dict[str, Metric], Mistakes]]:
        return {
            name: (metrics, mistakes_of([one for one in self.predictions if one.source == name], next(iter(metrics))))
            for name, source in self.summary.sources.items()
            if (metrics := task_metrics(source))
        }


def settings_for_all_rows(spec: JobSpec, summary: Summary) -> list[str]:
    """They train the same way on every usable client row. None if this run did."""
    clients = {index: summary.sources[source.name] for index, source in enumerate(spec.sources)}
    clients = {index: source for index, source in clients.items() if source.role == "client"}
    if not any(source.rows_never_trained for source in clients.values()):
        return []
    settings = [f"sources.{index}.holdout=0" for index in clients] + ["eval.select=last"]
    settings += ["eval.patience=null"] * bool(spec.eval.patience)
    fewest_passes = min(source.passes for source in clients.values())
    if spec.train.steps or spec.train.tokens or fewest_passes < 1:
        settings += [f"train.epochs={max(round(fewest_passes), 1)}", "train.steps=null", "train.tokens=null"]
    return settings


def _settings(spec: JobSpec) -> dict[str, object]:
    hidden = ("eval.prompts", *(_LORA_ONLY if spec.tune.method == "full" else ()))
    return {
        key: value
        for key, value in flatten(spec.model_dump(mode="json")).items()
        if key.partition(".")[0] in _SECTIONS_SHOWN and key not in hidden and value not in (None, [])
    }


def _file_name(origin: str) -> str:
    return PurePosixPath(origin).name


def _model_name(path: str) -> str:
    """A report is passed on, and its readers cannot reach the folder."""
    return _file_name(path) if path.startswith("/") or "://" in path else path


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _start(text: str, length: int) -> str:
    return text.strip() if len(text) <= length else text[:length].strip() + "…"


def _end(text: str, length: int) -> str:
    return text.strip() if len(text) <= length else "…" + text[-length:].strip()
