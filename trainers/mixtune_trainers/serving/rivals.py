"""Whether something on the cluster waits for a device that a replica holds, or would take. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixtune.cluster.capacity import Need, NodeGroup, Resources, accelerators


@dataclass(frozen=True)
class ClusterView:
    nodes: Sequence[Resources]
    free: Sequence[Resources]
    unreserved: Sequence[Resources]
    """For each node, what no job's workers hold."""
    groups: Sequence[NodeGroup]
    waiting_jobs: Sequence[Sequence[Resources]]
    waiting_others: Sequence[Resources]
    """Single tasks and actors: other replicas, and evaluations."""

    def job_needs(self, own: Need) -> bool:
        """Only a job that could start if the replicas left. For a larger one they would stay away in vain."""
        return any(
            (need := _competing(bundles, own)) and Need(own.kind).count(bundles) <= need.count(self.unreserved)
            for bundles in self.waiting_jobs
        )

    def other_needs(self, own: Need) -> bool:
        needs = filter(None, (_competing([bundle], own) for bundle in self.waiting_others))
        return any(not need.count(self.free) and not self.can_grow(need) for need in needs)

    def can_grow(self, need: Need) -> bool:
        return need.ceiling(self.nodes, self.groups) > need.count(self.nodes)


def _competing(bundles: Sequence[Resources], own: Need) -> Need | None:
    """What these ask for, if a device like `own` would do."""
    need = Need(own.kind, next(iter(accelerators(bundles)), None))
    same_type = need.accelerator is None or own.accelerator in (None, need.accelerator)
    return need if same_type and Need(own.kind).count(bundles) else None
