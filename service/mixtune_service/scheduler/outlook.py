"""Each queued job's place, and when it should start if nothing else is submitted. Pure."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mixtune.cluster.capacity import Need
from mixtune.runs.estimate import Estimate
from mixtune_service.reasons import one_line
from mixtune_service.scheduler import limits
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.scheduler.queue import Decision, compete, need_for
from mixtune_service.store.records import JobRecord
from mixtune_service.store.usage import Accounts

_MOVED_SECONDS = 20


@dataclass(frozen=True)
class _Holding:
    until: float
    need: Need
    workers: int
    team: str


def new_places(
    planned: Sequence[Decision],
    held: Sequence[Decision],
    active: Iterable[JobRecord],
    capacity: Capacity,
    accounts: Accounts,
    now: float,
) -> Iterator[tuple[JobRecord, str, int, float | None]]:
    """The waiting jobs whose reason, position or expected start has changed. `held` wait for more than devices."""
    waiting, others = ([one for one in some if one.action == "wait"] for some in (planned, held))
    starts = _expected_starts([one.job for one in waiting], active, capacity, accounts, now)
    for position, (decision, start) in enumerate(itertools.zip_longest([*waiting, *others], starts), 1):
        job, reason = decision.job, one_line(decision.reason)
        is_off = abs((start or 0) - (job.expected_start or 0)) > _MOVED_SECONDS
        if is_off or (job.queue_position, job.reason) != (position, reason):
            yield job, reason, position, start


def _expected_starts(
    in_order: Iterable[JobRecord], active: Iterable[JobRecord], capacity: Capacity, accounts: Accounts, now: float
) -> Iterator[float | None]:
    """None where that rests on a job of unknown length, or on someone's decision."""
    held = [
        _Holding(
            now + _seconds_left(job), need_for(job, capacity), job.most_workers or job.compute.max_workers, job.team
        )
        for job in active
    ]
    latest: dict[Need, float] = {}
    for job in in_order:
        need, compute, account = need_for(job, capacity), job.compute, accounts[job.team]
        room = capacity.ceiling(need)
        allowed = account.limits.gpus if capacity.counts(need) and account.limits.gpus is not None else room
        if not limits.may_go_on(job, account) or min(room, allowed) < compute.min_workers:
            yield None
            continue
        rivals = [one for one in held if compete(one.need, need)]
        turn = max([now, *(time for other, time in latest.items() if compete(other, need))])
        turn = max(turn, _when_free(rivals, room - compute.min_workers))
        start = max(turn, _when_free([one for one in rivals if one.team == job.team], allowed - compute.min_workers))
        latest[need] = turn
        held = [one for one in held if one.until > turn or one.need != need]
        held.append(_Holding(start + _seconds_left(job), need, min(compute.max_workers, room, allowed), job.team))
        yield start if start < math.inf else None


def _when_free(held: Sequence[_Holding], spare: int) -> float:
    """From when on they hold no more than `spare`."""
    for one in sorted(held, key=lambda one: -one.until):
        if (spare := spare - one.workers) < 0:
            return one.until
    return 0


def _seconds_left(job: JobRecord) -> float:
    limit = 3600 * (job.compute.max_hours or math.inf)
    limit = max(limit - job.gpu_seconds / (job.gpus or job.compute.min_workers), 0)
    if job.status == "running" and job.eta_seconds is not None:
        return min(job.eta_seconds, limit)
    if job.estimate and job.progress < 1:  # Of a finished job that is made longer, the part that is done is unknown.
        return Estimate.model_validate(job.estimate).likeliest_seconds * (1 - job.progress)
    return limit
