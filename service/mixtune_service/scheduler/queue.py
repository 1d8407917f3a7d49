"""Which queued jobs start now, and why the others do not. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mixtune.cluster.capacity import DeviceKind, Need, need_of, never_fits
from mixtune.spec import ComputeSpec
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.store.records import JobRecord


@dataclass(frozen=True)
class Decision:
    job: JobRecord
    action: Literal["start", "wait", "fail"]
    reason: str
    device: DeviceKind | None = None
    user_error: bool = False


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


def judge_size(job: JobRecord, capacity: Capacity) -> Decision | None:
    """Fails a job that is larger than the cluster can ever be. One that has fitted before waits for its nodes."""
    reason = None if job.device else never_fits(_compute(job), capacity.nodes, capacity.groups)
    return Decision(job, "fail", reason, user_error=True) if reason else None


def plan(queued: Iterable[JobRecord], active: Iterable[JobRecord], capacity: Capacity) -> list[Decision]:
    """By priority, then by age. No job passes a waiting one that needs the same devices, so a large job gets its turn.

    A job with `workers: [min, max]` starts once `min` are free, and then counts as `max`, since it grows by itself.
    """
    reservations = [_Reservation(_need(job, capacity), _compute(job).max_workers) for job in active]
    started: list[_Reservation] = []
    blocked: set[Need] = set()
    decisions = []
    for job in sorted(queued, key=lambda job: (-job.spec.get("priority", 0), job.number)):
        compute, need = _compute(job), _need(job, capacity)
        wanted = f"{compute.min_workers} x {need}"
        if (ceiling := capacity.ceiling(need)) < compute.min_workers:
            reason = f"Waiting for nodes to return: it needs {wanted}, and the cluster has {ceiling} now."
        elif any(_compete(need, ahead) for ahead in blocked):
            reason = "Waiting behind a job that came earlier or has a higher priority, and needs the same devices."
        elif (free := _free(need, reservations, started, capacity)) < compute.min_workers:
            reason = f"Waiting for {wanted}: {max(free, 0)} of the cluster's {ceiling} are free."
            blocked.add(need)
        else:
            started.append(_Reservation(need, compute.max_workers))
            decisions.append(Decision(job, "start", "Starting on the cluster.", need.kind))
            continue
        decisions.append(Decision(job, "wait", reason, need.kind))
    return decisions


def _compute(job: JobRecord) -> ComputeSpec:
    return ComputeSpec.model_validate(job.spec.get("compute"))


def _need(job: JobRecord, capacity: Capacity) -> Need:
    compute = _compute(job)
    return Need(job.device, compute.accelerator) if job.device else need_of(compute, capacity.nodes, capacity.groups)


def _compete(one: Need, other: Need) -> bool:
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
