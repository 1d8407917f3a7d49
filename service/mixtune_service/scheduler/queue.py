"""Which queued jobs start now, and why the others do not. Pure."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mixtune.cluster.capacity import DeviceKind, Need, need_of, never_fits
from mixtune_service.scheduler import limits
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.store.records import JobRecord
from mixtune_service.store.usage import Accounts
from mixtune_service.sweeps.data import has_prepared, preparer

# A GPU that a team holds or is next for counts as this much use, or one team would take all that falls free at once.
_HELD_SECONDS = 3600


@dataclass(frozen=True)
class Decision:
    job: JobRecord
    action: Literal["start", "wait", "fail"]
    reason: str
    device: DeviceKind | None = None
    user_error: bool = False
    most_workers: int = 0
    """For a start: how far the job may grow."""


@dataclass(frozen=True)
class _Reservation:
    need: Need
    workers: int


def judge_parent(job: JobRecord, parent: JobRecord) -> Decision | None:
    """For a job that starts from another's result. None once that result is there."""
    if parent.status == "succeeded":
        return None
    use = "starts from" if job.kind == "training" else "scores"
    if parent.status == "failed":
        return Decision(job, "fail", f"Job {parent.id}, whose result it {use}, failed: {parent.reason}")
    if parent.status == "cancelled":
        return Decision(job, "fail", f"Job {parent.id}, whose result it {use}, was cancelled.")
    return Decision(job, "wait", f"Waiting for job {parent.id}, whose result it {use}; it is {parent.status}.")


def judge_data(job: JobRecord, sweep: Sequence[JobRecord]) -> Decision | None:
    if (origin := preparer(job, sweep)) is None or has_prepared(origin):
        return None
    return Decision(job, "wait", f"Waiting for job {origin.id} to prepare the data that their sweep shares.")


def judge_size(job: JobRecord, capacity: Capacity) -> Decision | None:
    """Fails a job that is larger than the cluster can ever be. One that has fitted before waits for its nodes."""
    reason = None if job.device else never_fits(job.compute, capacity.nodes, capacity.groups)
    return Decision(job, "fail", reason, user_error=True) if reason else None


def plan(
    queued: Iterable[JobRecord], active: Iterable[JobRecord], capacity: Capacity, accounts: Accounts | None = None
) -> list[Decision]:
    """In the queue's order. No job passes a waiting one that needs the same devices, so a large job gets its turn.

    One that waits for its own team's limit holds up only that team. A job with `workers: [min, max]` starts once `min`
    are free, and then counts as `max`, or as what its team has left, since it grows by itself.
    """
    accounts = Accounts() if accounts is None else accounts
    reservations = [
        _Reservation(need_for(job, capacity), job.most_workers or job.compute.max_workers) for job in active
    ]
    started: list[_Reservation] = []
    blocked: set[Need] = set()
    at_limit: set[str] = set()
    granted: dict[str, int] = {}
    decisions = []
    for job in _in_order(queued, accounts):
        compute, need, account = job.compute, need_for(job, capacity), accounts[job.team]
        account = replace(account, gpus=account.gpus + granted.get(job.team, 0))
        wanted, gpus = f"{compute.min_workers} x {need}", compute.min_workers * capacity.counts(need)
        allowed = account.limits.gpus if gpus else None
        if (ceiling := capacity.ceiling(need)) < compute.min_workers:
            reason = f"Waiting for nodes to return: it needs {wanted}, and the cluster has {ceiling} now."
        elif obstacle := limits.obstacle(account, gpus):
            reason = obstacle
            if allowed is not None and gpus <= allowed:
                at_limit.add(job.team)
        elif gpus and job.team in at_limit:
            reason = "Waiting behind an earlier job of its team, which needs more of the team's GPUs than are free."
        elif any(compete(need, ahead) for ahead in blocked):
            reason = "Waiting behind a job that is ahead in the queue, and needs the same devices."
        elif (free := _free(need, reservations, started, capacity)) < compute.min_workers:
            reason = f"Waiting for {wanted}: {max(free, 0)} of the cluster's {ceiling} are free."
            blocked.add(need)
        else:
            most = compute.max_workers if allowed is None else min(compute.max_workers, allowed - account.gpus)
            if gpus:  # Or it would be paused as soon as it had started, again and again.
                most = int(max(compute.min_workers, min(most, limits.affordable(account))))
            most -= most % compute.sequence_parallel
            started.append(_Reservation(need, most))
            granted[job.team] = granted.get(job.team, 0) + most * bool(gpus)
            decisions.append(Decision(job, "start", "Starting on the cluster.", need.kind, most_workers=most))
            continue
        decisions.append(Decision(job, "wait", reason, need.kind))
    return decisions


def _in_order(queued: Iterable[JobRecord], accounts: Accounts) -> Iterator[JobRecord]:
    """By priority, then the team that has used least, then by age."""
    ranked = sorted((-limits.priority_of(job, accounts[job.team].limits), job.number, job) for job in queued)
    lines: dict[str, deque[tuple[int, int, JobRecord]]] = {}
    for entry in ranked:
        lines.setdefault(entry[2].team, deque()).append(entry)

    def head(team: str, used: float) -> tuple[int, float, int, str]:
        return lines[team][0][0], used, lines[team][0][1], team

    heads = sorted(head(team, accounts[team].gpu_seconds + _HELD_SECONDS * accounts[team].gpus) for team in lines)
    while heads:
        _, used, _, team = heapq.heappop(heads)
        yield (job := lines[team].popleft()[2])
        if lines[team]:
            heapq.heappush(heads, head(team, used + _HELD_SECONDS * job.compute.min_workers))


def need_for(job: JobRecord, capacity: Capacity) -> Need:
    compute = job.compute
    return Need(job.device, compute.accelerator) if job.device else need_of(compute, capacity.nodes, capacity.groups)


def compete(one: Need, other: Need) -> bool:
    return one.kind == other.kind and len({one.accelerator, other.accelerator} - {None}) <= 1


def _free(need: Need, reservations: Sequence[_Reservation], started: Sequence[_Reservation], capacity: Capacity) -> int:
    def left(pool: Need) -> int:
        def held(some: Sequence[_Reservation]) -> int:
            return sum(
                reservation.workers for reservation in some if pool in (reservation.need, Need(reservation.need.kind))
            )

        # Our own count has the jobs whose workers are not up yet; Ray's has other people's runs.
        return capacity.ceiling(pool) - max(held(reservations), pool.count(capacity.taken)) - held(started)

    return min(left(need), left(Need(need.kind)))
