"""The rows of the database, as typed values."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from mixtune.client.objects import JobKind, JobStatus, TaskStatus
from mixtune.cluster.capacity import DeviceKind
from mixtune.runs.team_secrets import SecretName
from mixtune.spec import ComputeSpec

T = TypeVar("T")

ACTIVE: tuple[JobStatus, ...] = ("starting", "running")
FINISHED: tuple[JobStatus, ...] = ("succeeded", "failed", "cancelled")
UNFINISHED: tuple[JobStatus, ...] = ("queued", "starting", "running", "paused")


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(8)}"


def hash_secret(secret: str) -> str:
    """Keys and tokens are long and random, so a slow password hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


@dataclass(frozen=True)
class RecordPage(Generic[T]):
    items: list[T]
    has_more: bool

    @staticmethod
    def of(one_too_many: list[T], limit: int) -> "RecordPage[T]":
        return RecordPage(one_too_many[:limit], len(one_too_many) > limit)


@dataclass(frozen=True)
class Caller:
    team: str
    name: str | None = None
    admin: bool = False

    def sees(self, team: str) -> bool:
        return self.admin or team == self.team


@dataclass(frozen=True)
class KeyRecord:
    id: str
    secret_hash: str
    name: str
    team: str
    admin: bool
    created_at: float = field(default_factory=time.time)
    revoked_at: float | None = None


@dataclass(frozen=True)
class SecretRecord:
    team: str
    name: SecretName
    encrypted: str
    updated_at: float
    updated_by: str | None


@dataclass(frozen=True)
class UploadRecord:
    id: str
    team: str
    number: int = 0
    # The row exists before the first byte is stored and until the last is removed, so a crash orphans nothing.
    state: Literal["uploading", "ready", "deleted"] = "uploading"
    filename: str = ""
    stored_name: str = ""
    is_folder: bool = False
    purpose: str = "fine-tune"
    size: int = 0
    created_at: float = field(default_factory=time.time)
    touched_at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class JobRecord:
    id: str
    team: str
    spec: dict[str, Any]  # as the caller wrote it, with `file-...` and `job:...`
    kind: JobKind = "training"
    number: int = 0
    created_by: str | None = None
    fine_tuning: dict[str, Any] | None = None  # the request, when it came through OpenAI's API
    idempotency_key: str | None = None
    request_digest: str | None = None

    status: JobStatus = "queued"
    reason: str | None = None
    user_error: bool = False
    desired_state: Literal["run", "pause", "cancel"] = "run"
    stop_requested: bool = False  # this attempt must save and end, even if a resume has come since
    deleted: bool = False
    device: DeviceKind | None = None  # set once the cluster has been large enough; missing nodes are then waited for

    attempt: int = 0  # one attempt is one Ray job
    submitted: bool = False  # Ray has confirmed this attempt
    attempt_first_seq: int = 1
    crashes: int = 0  # attempts in a row that died without saving anything new
    stalled: bool = False  # this attempt's driver gave no sign of life, and is being ended for that
    token_hash: str | None = None

    last_seq: int = 0  # every event up to this one is stored, and none after it
    step: int = 0
    trained_tokens: int | None = None
    progress: float = 0.0
    eta_seconds: float | None = None

    created_at: float = field(default_factory=time.time)
    started_at: float | None = None
    finished_at: float | None = None

    output: str | None = None  # the folder of a run that was started outside the service, and only reports to it
    heard_at: float | None = None  # when such a run last did

    hardware: str | None = None  # of its latest attempt: CPU, GPU, or an accelerator type
    most_workers: int | None = None  # how far this attempt may grow
    workers: int | None = None  # as its run last reported
    gpus: int = 0  # what it is charged for now
    awaits_nodes: bool = False  # meanwhile it is not charged
    gpus_since: float | None = None  # what it used before this time has been booked
    price: float | None = None  # of a GPU hour, when this attempt began
    gpu_seconds: float = 0.0  # booked, in all months
    disk_bytes: int | None = None  # None until its folder has been measured
    over_limit: str | None = None  # why the service has paused it; it is queued again when that has passed

    estimate: dict[str, Any] | None = None
    queue_position: int | None = None
    expected_start: float | None = None

    sweep: str | None = None
    sweep_values: dict[str, Any] | None = None
    may_stop_early: bool = False
    fell_behind: str | None = None  # why its sweep has stopped it

    def holding(self, gpus: int, since: float) -> "JobRecord":
        """Storing this books what it held until then."""
        since = max(since, self.gpus_since or since)
        used = self.gpus * (not self.awaits_nodes) * (since - (self.gpus_since or since))
        return replace(self, gpus=gpus, gpus_since=since, gpu_seconds=self.gpu_seconds + used)

    @property
    def most_gpus(self) -> int:
        return (self.most_workers or 0) if self.gpus else 0

    @property
    def compute(self) -> ComputeSpec:
        return ComputeSpec.model_validate(self.spec.get("compute"))

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def is_finished(self) -> bool:
        return self.status in FINISHED

    @property
    def submission_id(self) -> str:
        """The same for every try at one attempt, and Ray refuses an id that it knows: so submitting twice is safe."""
        return f"{self.id}-{self.attempt}"


@dataclass(frozen=True)
class TaskRecord:
    """A `mixtune` command that the service runs in another process."""

    id: str
    team: str
    kind: Literal["inspection", "export", "estimate"]
    arguments: dict[str, Any]
    status: TaskStatus = "queued"
    tries: int = 0
    leased_until: float = 0.0
    result: dict[str, Any] | None = None
    error: str | None = None
    created_at: float = field(default_factory=time.time)
