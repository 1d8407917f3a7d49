"""Internal: the objects of the REST API, shared by the service and its client. Times are Unix seconds."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from mixtune.runs.estimate import Estimate
from mixtune.runs.summary import Pushed
from mixtune.runs.team_secrets import SecretName

T = TypeVar("T")

JobStatus = Literal["queued", "starting", "running", "paused", "succeeded", "failed", "cancelled"]
JobKind = Literal["training", "evaluation"]
TaskStatus = Literal["queued", "running", "succeeded", "failed"]

# Nothing happens to a job in one of these until someone resumes it.
AT_REST: tuple[JobStatus, ...] = ("paused", "succeeded", "failed", "cancelled")


class ApiObject(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Page(ApiObject, Generic[T]):
    """To get the next page, pass the last item's `id` (an event's `seq`) as `after`."""

    model_config = ConfigDict(use_attribute_docstrings=False)  # pydantic cannot find the source of `Page[Job]`

    object: Literal["list"] = "list"
    data: list[T]
    has_more: bool = False


class Job(ApiObject):
    """The service's record of one run, or of one evaluation."""

    object: Literal["job"] = "job"
    id: str
    kind: JobKind = "training"
    name: str | None
    team: str
    created_by: str | None
    """The name of the key that submitted it."""
    status: JobStatus
    reason: str | None
    """Why it waits or failed, or what it is doing, in one sentence."""
    user_error: bool
    """It failed because the spec or the data is wrong."""
    stopping: Literal["pause", "cancel"] | None
    """What was asked for, while the run is still saving."""
    priority: int
    step: int
    progress: float
    """From 0 to 1."""
    eta_seconds: float | None
    attempts: int
    """How often the job has been handed to Ray."""
    created_at: float
    started_at: float | None
    finished_at: float | None
    spec: dict[str, Any]
    """As it was sent, with the changes that came with a resume."""
    output: str | None = None
    """The run folder, if the run was started outside the service and only reports to it."""
    sweep: str | None = None
    """The id of the sweep that it is a run of."""
    queue_position: int | None = None
    """From 1, among the queued jobs of all teams."""
    expected_start: float | None = None
    """Null while a job before it has no estimate, or while it waits for something other than devices."""
    estimate: Estimate | None = None
    """Made while it waits in the queue."""
    gpu_hours: float = 0
    """Used so far."""


class File(ApiObject):
    """An upload. A spec names it by its id."""

    object: Literal["file"] = "file"
    id: str
    filename: str
    bytes: int
    purpose: str
    status: Literal["processed"] = "processed"
    is_folder: bool
    """It was sent as a `.tar` archive, and stands for the folder inside."""
    created_at: int


class Secret(ApiObject):
    """A Hub token or tracker key, without its value."""

    object: Literal["secret"] = "secret"
    name: SecretName
    source: Literal["team", "operator"] | None
    """Whose value the team's jobs get. The operator may share a secret without having set it."""
    updated_at: float | None = None
    updated_by: str | None = None
    """The name of the key that set it."""


class Deleted(ApiObject):
    object: Literal["file", "job", "secret", "webhook"]
    id: str
    deleted: bool = True


class Checkpoint(ApiObject):
    object: Literal["checkpoint"] = "checkpoint"
    id: str
    step: int
    bytes: int
    eval_losses: dict[str, float | None]
    """Held-out loss by source, if this step was evaluated."""
    created_at: float


class PendingExport(ApiObject):
    object: Literal["export"] = "export"
    message: str


class Push(ApiObject):
    id: str
    object: Literal["push"] = "push"
    status: Literal["queued", "running", "succeeded", "failed"]
    result: Pushed | None = None
    error: str | None = None
    created_at: float


class Curve(ApiObject):
    steps: list[int]
    values: list[float]


class Restart(ApiObject):
    step: int
    """Training went on after this step."""
    reason: str | None


class Notice(ApiObject):
    time: float
    step: int | None
    level: Literal["info", "warning"]
    message: str


class Metrics(ApiObject):
    """Curves for charts. A thinned curve keeps its ends, and the lowest and highest point of each stretch."""

    object: Literal["metrics"] = "metrics"
    last_seq: int
    """The last event that the curves include: stream from here to keep them current."""
    curves: dict[str, Curve]
    """`loss`, `grad_norm`, `learning_rate`, `tokens_per_second` and `peak_memory_bytes`."""
    sources: dict[str, dict[str, Curve]]
    """By source: `loss`, `eval_loss`, `weight` (asked), and as delivered, in `mix.unit`, `share` (so far) and
    `recent_share` (over the last hundredth of the steps, and at least 5). What a source's objective measures is
    `metrics.NAME` for the steps and `eval_metrics.NAME` for the held-out rows."""
    total_steps: int | None = None
    """As estimated when training last began."""
    restarts: list[Restart] = []
    """Like the next two, the latest 200."""
    skipped_steps: list[int] = []
    notices: list[Notice] = []
    """The run's notices, restarts and changes of the mix."""


class SpecProblem(ApiObject):
    message: str
    param: str | None
    """The setting at fault, such as `sources[0].path`."""
    line: int | None
    """Where that is in `yaml`, counted from 1."""


class SpecDocument(ApiObject):
    """One spec, as values and as text."""

    object: Literal["spec"] = "spec"
    spec: dict[str, Any]
    yaml: str
    problem: SpecProblem | None
    """Why a job with this spec would be refused."""
    problems: list[SpecProblem] = []
    """`problem`, and the other settings that are wrong."""


class DevicePool(ApiObject):
    """Devices of one type, counted in workers."""

    kind: Literal["cpu", "gpu"]
    accelerator: str | None = None
    total: int
    used: int
    free: int
    limit: int | None
    """What an autoscaling cluster can grow to; otherwise the total. Null when it has no bound."""


class Cluster(ApiObject):
    object: Literal["cluster"] = "cluster"
    devices: list[DevicePool]
    queued_jobs: int
    active_jobs: int


class Inspection(ApiObject):
    """A dry run of a spec."""

    object: Literal["inspection"] = "inspection"
    id: str
    status: TaskStatus
    """`succeeded` means that there is a result; what is wrong with the data is in its `problems`."""
    result: dict[str, Any] | None
    """What `mixtune inspect --json` prints."""
    estimate: Estimate | None = None
    """Null if no job with a model of about this size has finished on that hardware."""
    error: str | None
    created_at: float


class ErrorDetail(ApiObject):
    message: str
    type: str
    param: str | None
    """The field at fault, such as `sources[0].path`."""
    code: str


class ErrorBody(ApiObject):
    error: ErrorDetail
