"""What a team's limits mean for its jobs. Pure."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mixtune.client.team_objects import Limits
from mixtune.spec import EvaluationSpec, JobSpec
from mixtune_service.refusals import OverLimit
from mixtune_service.store.records import JobRecord
from mixtune_service.store.usage import FREE_DISK, Account, Accounts, size

# Saving takes GPU time too, so jobs are paused this long before their team's hours are gone.
_SAVE_SECONDS, _MOST_KEPT_SHARE = 120, 0.05


def require_within(spec: JobSpec | EvaluationSpec, limits: Limits) -> None:
    """Refuses what could never start."""
    workers = spec.compute.min_workers if isinstance(spec, JobSpec) else 1
    if limits.gpus is not None and workers > limits.gpus and spec.compute.device != "cpu":
        raise OverLimit(
            f"The job needs {workers} at once, and team {limits.team} may hold {_gpus(limits.gpus)}. "
            "Lower compute.workers, or ask the operator for more.",
            "compute.workers",
        )
    # A job that asks for no priority gets the team's highest, if that is below the default.
    asked = spec.given().get("priority")
    if limits.priority is not None and asked is not None and asked > limits.priority:
        raise OverLimit(f"priority is {asked}, and team {limits.team} may use {limits.priority} at most.", "priority")


def priority_of(job: JobRecord, limits: Limits) -> int:
    asked: int = job.spec.get("priority", 0)
    return asked if limits.priority is None else min(asked, limits.priority)


def obstacle(account: Account, gpus: int) -> str | None:
    """Why a job that takes this many more cannot start now."""
    limits = account.limits
    # Twice the time to save, or it would be paused as soon as it had started.
    if full := _disk_is_full(account) or (gpus and _hours_are_gone(account, account.gpus + gpus, saves=2)):
        return full
    if gpus and limits.gpus is not None and account.gpus + gpus > limits.gpus:
        allowed = f"Team {limits.team} may hold {_gpus(limits.gpus)} at once."
        return f"{allowed} It holds {account.gpus}, and this job needs {gpus}."
    return None


def affordable(account: Account) -> float:
    """How many more GPUs the team's hours leave twice the time to save for."""
    if not (hours := account.limits.gpu_hours):
        return math.inf
    return (3600 * hours - account.gpu_seconds) // (2 * _save_seconds(hours)) - account.gpus


def to_pause(active: Iterable[JobRecord], accounts: Accounts) -> Iterator[tuple[JobRecord, str]]:
    """The jobs that have reached a limit, with the reason. Where a limit on GPUs was lowered, the newest give way."""
    kept: dict[str, int] = {}
    for job in (job for job in active if not job.stop_requested):
        account = accounts[job.team]
        reason = _disk_is_full(account) or (job.gpus and _hours_are_gone(account, account.gpus, saves=1))
        limit, held = account.limits.gpus, kept.get(job.team, 0) + job.most_gpus
        if not reason and job.gpus and limit is not None and held > limit:
            reason = f"Team {job.team} may now hold {_gpus(limit)} at once. The job goes on when it has room."
        if reason and job.kind == "training":  # An evaluation cannot save, so it may finish.
            yield job, reason
        else:
            kept[job.team] = held


def paused_for(reason: str, job: JobRecord) -> JobRecord:
    if job.stop_requested:
        return job
    return replace(job, desired_state="pause", stop_requested=True, reason=reason, over_limit=reason)


def queued_again(reason: str, job: JobRecord) -> JobRecord:
    return replace(job, status="queued", desired_state="run", reason=reason, over_limit=None) if job.over_limit else job


def may_go_on(job: JobRecord, account: Account) -> bool:
    """For a job that a limit has paused. In the queue, it waits for its GPUs like any other."""
    unbounded = replace(account, limits=account.limits.model_copy(update={"gpus": None}))
    return obstacle(unbounded, job.compute.min_workers) is None


def _disk_is_full(account: Account) -> str | None:
    limit = account.limits.disk_bytes
    if limit is None or account.disk_bytes < limit:
        return None
    filled = f"Team {account.limits.team} has filled its {size(limit)} of disk."
    return f"{filled} The job goes on when there is room. {FREE_DISK}"


def _hours_are_gone(account: Account, gpus: int, saves: int) -> str | None:
    if (hours := account.limits.gpu_hours) is None:
        return None
    kept = saves * gpus * _save_seconds(hours)
    if account.gpu_seconds + kept < 3600 * hours:
        return None
    return (
        f"Team {account.limits.team} has used {account.gpu_seconds / 3600:,.2f} of its limit of {hours:,g} GPU hours "
        "for this month, which leaves too few. The job goes on next month, or when the operator raises the limit."
    )


def _save_seconds(hours: float) -> float:
    return min(_SAVE_SECONDS, _MOST_KEPT_SHARE * 3600 * hours)


def _gpus(count: int) -> str:
    return f"{count} GPU{'s' * (count != 1)}"
