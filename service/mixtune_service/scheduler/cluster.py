"""All that the reconciler needs of a Ray cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mixtune.cluster.capacity import Need, NodeGroup, Resources, accelerators
from mixtune_service.refusals import Unavailable


class ClusterUnavailable(Unavailable):
    """Ray gave no answer, which says nothing about its jobs."""


@dataclass(frozen=True)
class Submission:
    id: str
    arguments: Sequence[str]
    """What follows `python`."""
    environment: Mapping[str, str]
    """Anyone who can list Ray's jobs sees this, so nothing in it is of use by itself."""


@dataclass(frozen=True)
class RayJob:
    status: Literal["PENDING", "RUNNING", "SUCCEEDED", "FAILED", "STOPPED"]
    exit_code: int | None = None
    message: str = ""

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Resources]
    taken: Sequence[Resources] = ()
    """For each node, what workers hold there: ours, and those of runs that were submitted to Ray directly."""
    groups: Sequence[NodeGroup] = ()

    def ceiling(self, need: Need) -> int:
        return need.ceiling(self.nodes, self.groups)

    def counts(self, need: Need) -> bool:
        """Whether such a worker counts as a GPU in usage and limits. Where there are none, each CPU worker does."""
        return need.kind == "gpu" or not self.ceiling(Need("gpu"))

    def hardware(self, need: Need) -> str:
        """What speeds and prices are kept by. `GPU` is any of several types."""
        types = accelerators([*self.nodes, *(group.resources for group in self.groups)])
        return "CPU" if need.kind == "cpu" else need.accelerator or (types[0] if len(types) == 1 else "GPU")


class ClusterBackend(Protocol):
    """Every method may raise `ClusterUnavailable`."""

    def submit(self, submission: Submission) -> None:
        """Does nothing if Ray already has a job with this id."""

    def job(self, submission_id: str) -> RayJob | None:
        """None if Ray does not know it."""

    def stop(self, submission_id: str) -> None: ...

    def logs(self, submission_id: str) -> str | None: ...

    def capacity(self, *, fresh: bool = False) -> Capacity:
        """The autoscaler's limits may be minutes old unless `fresh`."""

    def ping(self) -> None: ...
