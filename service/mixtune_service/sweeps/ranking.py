"""Ranks a sweep's runs by what their models learned within the budget, and says which differences are noise."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mixtune.client.objects import AT_REST
from mixtune.client.team_objects import Sweep, SweepRun
from mixtune.runs.noise import is_noise
from mixtune.runs.summary import Summary
from mixtune.spec.metrics import heading
from mixtune.spec.sweep import label
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store
from mixtune_service.sweeps.learning import Learning, leading

BY_LOSS = "loss_change"


@dataclass(frozen=True)
class _Result:
    learning: Learning
    summary: Summary | None
    """Once it has succeeded."""

    @classmethod
    def of(cls, job: JobRecord, store: Store) -> Self:
        return cls(Learning.of(job, store), store.places.run(job).read_summary() if job.status == "succeeded" else None)

    @property
    def step(self) -> int:
        return (self.summary and self.summary.selected_step) or 0

    @property
    def change(self) -> float | None:
        if self.summary is None:
            return self.learning.readings[-1].change if self.learning.readings else None
        own = [source for name, source in self.summary.sources.items() if name in self.learning.sources]
        losses = np.array([(source.eval_loss_before, source.eval_loss_after) for source in own], float).reshape(-1, 2)
        before, after = losses.sum(axis=0)
        return float(after / before - 1) if before > 0 and math.isfinite(after) else None

    @property
    def within_budget(self) -> bool | None:
        return None if self.summary is None else not (self.summary.missed_budget or self.summary.missed_drift)

    @property
    def lead(self) -> tuple[str, str] | None:
        sources = self.summary.sources if self.summary else {}
        return leading(
            self.learning.spec, {name: sources[name].metrics for name in self.learning.sources if name in sources}
        )

    def score(self, lead: tuple[str, str] | None) -> float | None:
        if self.summary is None or lead is None:
            return self.change if self.summary else None
        metric = self.summary.sources[lead[0]].metrics.get(lead[1])
        return metric.after if metric else None

    def row_scores(self, lead: tuple[str, str]) -> dict[object, float]:
        """Empty for a metric that is no mean over rows."""
        file = self.learning.run.predictions_file
        rows = map(json.loads, file.read_bytes().splitlines() if file.exists() else ())
        answered = (row for row in rows if row["source"] == lead[0] and lead[1] in row.get("scores", {}))
        scores: dict[object, float] = {(row["prompt"], row["reference"]): row["scores"][lead[1]][1] for row in answered}
        values = self.learning.row_values(self.step, lead[1])
        return scores or {index: value for index, value in enumerate(values.tolist()) if math.isfinite(value)}


def ranked(group: Sequence[JobRecord], store: Store) -> Sweep:
    results = [_Result.of(job, store) for job in group]
    leads = {result.lead for result in results if result.summary}
    lead = leads.pop() if len(leads) == 1 else None
    results.sort(key=lambda result: _standing(result, lead))
    inside = [result for result in results if result.within_budget and result.score(lead) is not None]
    ties = [(result, _is_tie(inside[0], result, lead)) for result in inside[1:]]
    at_rest = all(job.status in AT_REST and not (job.status == "paused" and job.over_limit) for job in group)
    return Sweep(
        id=group[0].sweep or "",
        at_rest=at_rest,
        measure=lead[1] if lead else BY_LOSS,
        leader=inside[0].learning.job.id if inside else None,
        verdict=_verdict(results, inside[0] if inside else None, ties, lead, at_rest),
        runs=[_shown(result, lead, any(tie for other, tie in ties if other is result)) for result in results],
    )


def _standing(result: _Result, lead: tuple[str, str] | None) -> tuple[int, float, float]:
    score, change = result.score(lead), result.change
    place = {True: 0, False: 1, None: 2}[result.within_budget]
    return place, math.inf if score is None else -score if lead else score, math.inf if change is None else change


def _is_tie(leader: _Result, other: _Result, lead: tuple[str, str] | None) -> bool | None:
    """By a paired t-test over the held-out rows, at 95%. None where they cannot be paired."""
    if lead and (ours := leader.row_scores(lead)) and (theirs := other.row_scores(lead)):
        return is_noise(np.array([ours[row] - theirs[row] for row in ours.keys() & theirs.keys()]))
    if not leader.learning.starts_like(other.learning):
        return None
    losses = [result.learning.row_values(result.step) for result in (other, leader)]
    return is_noise(losses[0] - losses[1]) if len(losses[0]) == len(losses[1]) else None


def _verdict(
    results: Sequence[_Result],
    leader: _Result | None,
    ties: Sequence[tuple[_Result, bool | None]],
    lead: tuple[str, str] | None,
    at_rest: bool,
) -> str:
    def name(result: _Result) -> str:
        return label(result.learning.job.sweep_values or {})

    over = sum(result.within_budget is False for result in results)
    if leader is None:
        if over:
            return f"No run has stayed within its budget{'' if at_rest else ' so far'}."
        if any(result.summary for result in results):
            return "The runs have no held-out rows to be ranked on. Give a source a holdout or an eval_path."
        return "No run has succeeded." if at_rest else "No run has finished yet."
    by = heading(lead[1]) if lead else "held-out loss"
    parts = [f"{'Best' if at_rest else 'Best so far'} by {by}: {name(leader)}."]
    if tied := [name(result) for result, tie in ties if tie]:
        others = "; ".join(tied[:3]) + f"; and {len(tied) - 3} more" * (len(tied) > 3)
        parts.append(f"Its lead is within the noise of the held-out rows over: {others}.")
    elif any(tie is None for _, tie in ties):
        parts.append("Whether its lead is more than noise cannot be told: the runs share too few held-out rows.")
    elif ties:
        parts.append("Its lead is beyond the noise of the held-out rows.")
    if (leader.change or 0) >= 0 and leader.change is not None:
        parts.append("But its held-out loss did not fall.")
    if over:
        parts.append(
            f"{over} of the runs forgot more than the budget allows, and rank{'s' * (over == 1)} lower for that."
        )
    return " ".join(parts)


def _shown(result: _Result, lead: tuple[str, str] | None, tied: bool) -> SweepRun:
    job = result.learning.job
    return SweepRun(
        job_id=job.id,
        values=job.sweep_values or {},
        status=job.status,
        reason=job.reason,
        progress=job.progress,
        stopped_early=job.status == "paused" and job.fell_behind is not None,
        score=result.score(lead),
        loss_change=result.change,
        within_budget=result.within_budget,
        tied=tied,
    )
