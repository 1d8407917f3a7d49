"""What the doctor learns. Most of it is gathered on the cluster, and comes back as JSON in a job's log."""

from typing import Literal

from pydantic import BaseModel

from mixtune.cluster.capacity import DeviceKind

MARKER = "survey: "
PHASE_MARKER = "phase: "


class Hub(BaseModel):
    state: Literal["signed in", "anonymous", "offline", "refused", "unreachable"]
    detail: str = ""


class Machine(BaseModel):
    name: str
    error: str | None = None
    """Why it could not be examined; nothing else is known then."""
    versions: dict[str, str] = {}
    gpus_offered: int = 0
    """By Ray."""
    gpus_usable: int = 0
    """By PyTorch."""
    torch_build: str | None = None
    """Such as `CUDA 13.0`; None for a build without GPU support."""
    kernel_fault: str | None = None
    """Why PyTorch cannot compute on the GPUs that it sees."""
    unused_gpu: str | None = None
    """What it has although Ray offers none, with the fix."""
    storage_error: str | None = None
    hub: Hub | None = None


class Pool(BaseModel):
    """Devices of one type, counted in workers."""

    name: str
    up: int
    ceiling: int


class AllReduce(BaseModel):
    kind: DeviceKind
    nodes: int = 0
    """0 when not enough nodes were free."""
    error: str | None = None
    bytes_per_second: float = 0
    network: str = ""
    """As NCCL names it, such as `IB` or `Socket`."""
    has_rdma: bool = False


class ClusterSurvey(BaseModel):
    nodes: list[Machine]
    pools: list[Pool]
    all_reduce: AllReduce


class Finding(BaseModel):
    check: str
    level: Literal["ok", "skipped", "warning", "failed"]
    message: str
    fix: str | None = None
