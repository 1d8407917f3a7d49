"""How many workers a cluster holds, now and once it has grown. A worker takes one GPU, or on CPU one logical CPU."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from mixtune.spec import ComputeSpec

Resources = Mapping[str, float]
DeviceKind = Literal["cpu", "gpu"]
UNLIMITED = sys.maxsize
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that the autoscaler may start."""

    resources: Resources
    max_nodes: int


@dataclass(frozen=True)
class Need:
    """What each worker of a job takes."""

    kind: DeviceKind
    accelerator: str | None = None

    def __str__(self) -> str:
        return f"{self.accelerator} GPU" if self.accelerator else self.kind.upper()

    @property
    def bundle(self) -> dict[str, float]:
        return {self.kind.upper(): 1, **({_ACCELERATOR + self.accelerator: 0.001} if self.accelerator else {})}

    def fits(self, node: Resources) -> int:
        """How many workers these resources of one node hold."""
        if self.accelerator and not node.get(_ACCELERATOR + self.accelerator):
            return 0
        return int(node.get(self.kind.upper(), 0))

    def count(self, nodes: Iterable[Resources]) -> int:
        return sum(map(self.fits, nodes))

    def ceiling(self, nodes: Iterable[Resources], groups: Iterable[NodeGroup]) -> int:
        """The most workers that the cluster can ever hold. The autoscaler's groups include the nodes it has started."""
        return max(self.count(nodes), min(UNLIMITED, sum(self._could_fit(group) for group in groups)))

    def _could_fit(self, group: NodeGroup) -> int:
        # Ray learns a node's kind of GPU when the node starts, so a group that names none may have the right one.
        named = accelerators([group.resources])
        return group.max_nodes * (self if named else Need(self.kind)).fits(group.resources)


def accelerators(nodes: Iterable[Resources]) -> list[str]:
    """The kinds of GPU that these nodes have."""
    return sorted({key.removeprefix(_ACCELERATOR) for node in nodes for key in node if key.startswith(_ACCELERATOR)})


def need_of(compute: ComputeSpec, nodes: Iterable[Resources], groups: Iterable[NodeGroup]) -> Need:
    """`auto` means GPUs wherever the cluster has any or can start any, even if none is up or free now."""
    gpus = compute.device == "gpu" or compute.accelerator or Need("gpu").ceiling(nodes, groups)
    return Need("gpu", compute.accelerator) if gpus and compute.device != "cpu" else Need("cpu")


def never_fits(compute: ComputeSpec, nodes: Iterable[Resources], groups: Iterable[NodeGroup]) -> str | None:
    """Why the job is larger than the cluster can ever be, if it is."""
    nodes, groups = list(nodes), list(groups)
    need = need_of(compute, nodes, groups)
    ceiling = need.ceiling(nodes, groups)
    if ceiling >= compute.min_workers:
        return None
    kinds = accelerators([*nodes, *(group.resources for group in groups)])
    if ceiling:
        fix = f"Lower compute.workers to {ceiling}, or add nodes."
    elif need.accelerator and kinds:
        fix = f"Set compute.accelerator to one that it has: {', '.join(kinds)}."
    else:
        fix = "Add such nodes, or set compute.device to what the cluster has."
    has = "can grow to" if groups else "has"
    return f"The job needs {compute.min_workers} x {need}, and the cluster {has} {ceiling}. {fix}"
