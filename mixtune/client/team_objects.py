"""Internal: the REST objects with which teams share a cluster: limits, usage, webhooks and sweeps."""

from typing import Any, Literal

from mixtune.client.objects import ApiObject, JobStatus


class Limits(ApiObject):
    """What the operator allows a team. Null is no limit."""

    object: Literal["limits"] = "limits"
    team: str
    """`*` stands for every team that has no such limit of its own."""
    gpus: int | None = None
    """At once. On a cluster without GPUs, each CPU worker counts as one."""
    gpu_hours: float | None = None
    """In a calendar month, in UTC."""
    disk_bytes: int | None = None
    """Of uploads and jobs together."""
    priority: int | None = None
    """The highest."""


class TeamUsage(ApiObject):
    team: str
    gpu_hours: float
    cost: float | None
    """Null while the operator has set no price for any of those hours."""
    gpus: int
    """Held now."""
    disk_bytes: int
    """Taken now."""
    limits: Limits


class JobUsage(ApiObject):
    id: str
    team: str
    name: str | None
    created_by: str | None
    status: JobStatus | None
    """Null once the job has been deleted."""
    gpu_hours: float
    cost: float | None
    disk_bytes: int


class Usage(ApiObject):
    """What was used in one month."""

    object: Literal["usage"] = "usage"
    month: str
    """Such as `2026-12`, in UTC."""
    currency: str
    teams: list[TeamUsage]
    jobs: list[JobUsage]
    """Those that ran in the month or take disk now, most hours first."""
    has_more: bool
    """More jobs than `limit` did."""


class Webhook(ApiObject):
    """An address that is told when one of the team's jobs ends, fails or pauses."""

    object: Literal["webhook"] = "webhook"
    id: str
    url: str
    team: str
    created_at: float
    created_by: str | None
    secret: str | None = None
    """What deliveries are signed with. Only the answer that creates the webhook has it."""
    pending: int = 0
    """Events that have not been delivered yet."""
    delivered_at: float | None = None
    error: str | None = None
    """Why the latest try failed, if it did."""


class SweepRun(ApiObject):
    job_id: str
    values: dict[str, Any]
    """Of the swept settings."""
    status: JobStatus
    reason: str | None
    progress: float
    stopped_early: bool
    score: float | None
    """In the sweep's `measure`, of the delivered model."""
    loss_change: float | None
    """Relative, on the held-out rows of your own sources; of the latest evaluation while there is no model."""
    within_budget: bool | None
    """False if it missed its forgetting budget or its `max_drift`. Null until it has succeeded."""
    tied: bool = False
    """It differs from the leader by less than the noise."""


class Sweep(ApiObject):
    """The jobs that one spec's `sweep` section made, best first."""

    object: Literal["sweep"] = "sweep"
    id: str
    at_rest: bool
    """Every run has ended or is paused."""
    measure: str
    """What ranks the runs: a metric's name, or `loss_change`."""
    leader: str | None
    """The id of the job that learned most within its budget, so far."""
    verdict: str
    runs: list[SweepRun]
