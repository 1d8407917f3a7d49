"""Stops a sweep's runs that have fallen clearly behind, by two of Optuna's pruners.

The median rule alone would stop every second run, however close, and the Wilcoxon test alone any run that is not the
very best. So a run is stopped only if both say so, and it is far behind.
"""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mixtune_service.refusals import NotFound
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store
from mixtune_service.sweeps.learning import Learning, Reading, Values

if TYPE_CHECKING:
    from optuna.pruners import BasePruner

log = logging.getLogger(__name__)

_FIRST, _LAST = 0.3, 0.85  # Before, a slow start says little. After, stopping saves little and costs the model.
_SAME_PROGRESS = 0.03
_LEAST_PEERS = 2
_FAR_BEHIND = 0.75  # Of what the leader has learned.
_P_VALUE = 0.05


class EarlyStopper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, object] = {}

    def judge_all(self) -> None:
        running = {job.sweep for job in self._store.jobs.with_status("running") if job.sweep and job.may_stop_early}
        self._seen = {sweep: self._judge(sweep) for sweep in running}

    def _judge(self, sweep: str) -> object:
        group = self._store.jobs.of_sweep(sweep)
        if (news := self._store.events.count(group, "eval")) == self._seen.get(sweep):
            return news
        runs = [Learning.of(job, self._store) for job in group]
        for run in runs:
            if run.job.status == "running" and run.job.may_stop_early and (reason := why_behind(run, runs)):
                self._stop(run.job, reason)
        return news

    def _stop(self, seen: JobRecord, reason: str) -> None:
        def stopped(job: JobRecord) -> JobRecord:
            if job.status != "running" or job.stop_requested or job.progress > _LAST:
                return job
            log.info("job=%s action=stop %s", job.id, reason)
            return replace(job, desired_state="pause", stop_requested=True, reason=reason, fell_behind=reason)

        with suppress(NotFound):
            self._store.jobs.change(seen.id, stopped)


def why_behind(run: Learning, group: Sequence[Learning]) -> str | None:
    """Only peers inside their budget count: one that learns fast by forgetting must not stop the right winner."""
    if not run.readings or not _FIRST <= (progress := run.readings[-1].progress) <= _LAST:
        return None
    own = min(run.readings, key=lambda reading: reading.change)
    readings = ((peer, _best_by(peer, progress)) for peer in group if peer is not run)
    peers = [(peer, reading) for peer, reading in readings if reading and peer.starts_like(run)]
    if len(peers) < _LEAST_PEERS:
        return None
    leader, best = min(peers, key=lambda pair: pair[1].change)
    scores_better = own.metric is not None and best.metric is not None and own.metric > best.metric
    if best.change >= 0 or own.change <= _FAR_BEHIND * best.change or scores_better:
        return None
    from optuna.pruners import MedianPruner, WilcoxonPruner

    with warnings.catch_warnings(action="ignore"):  # It is marked as experimental.
        row_by_row = WilcoxonPruner(p_threshold=_P_VALUE)
    changes = [np.array([reading.change]) for _, reading in peers]
    if not _prunes(MedianPruner(n_startup_trials=_LEAST_PEERS), np.array([own.change]), changes):
        return None
    if not _prunes(row_by_row, run.row_values(own.step), [leader.row_values(best.step)]):
        return None
    return (
        f"Stopped early: after {progress:.0%} of the run its held-out loss had changed by {own.change:+.1%}, "
        f"and that of job {leader.job.id} by {best.change:+.1%}."
    )


def _best_by(peer: Learning, progress: float) -> Reading | None:
    """None unless the peer has got that far."""
    if not peer.readings or (peer.readings[-1].progress < progress - _SAME_PROGRESS and peer.job.status != "succeeded"):
        return None
    usable = [one for one in peer.readings if one.progress <= progress + _SAME_PROGRESS and one.within_budget]
    return min(usable, key=lambda reading: reading.change, default=None)


def _prunes(pruner: "BasePruner", own: Values, peers: Sequence[Values]) -> bool:
    """The study is made anew from what is stored, so a restart of the service forgets nothing."""
    import optuna

    if not all(len(values) and np.isfinite(values).all() for values in (own, *peers)):
        return False
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(pruner=pruner, sampler=optuna.samplers.RandomSampler())
    for values in peers:
        study.add_trial(optuna.create_trial(value=values.mean(), intermediate_values=dict(enumerate(values.tolist()))))
    running = optuna.trial.TrialState.RUNNING
    return pruner.prune(study, optuna.create_trial(state=running, intermediate_values=dict(enumerate(own.tolist()))))
