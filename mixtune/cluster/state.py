"""What the connected Ray says about its nodes. Ray has no public call for most of this, so it is kept in one place."""

import os
import sys

import ray
from ray._private import state, utils, worker

from mixtune.cluster.capacity import UNLIMITED, NodeGroup, Resources


def draining_nodes() -> dict[str, float | None]:
    """The nodes that are about to go, with their deadline in Unix seconds if they have one."""
    return {node: ms / 1000 if ms else None for node, ms in state.state.get_draining_nodes().items()}


def total_resources() -> dict[str, Resources]:
    """Of each node that takes new work, by its id."""
    draining = draining_nodes()
    return {n["NodeID"]: n["Resources"] for n in ray.nodes() if n["Alive"] and n["NodeID"] not in draining}


def free_resources() -> list[Resources]:
    free = state.available_resources_per_node()
    return [free.get(node, {}) for node in total_resources()]


def pending_demand() -> tuple[list[list[Resources]], list[Resources]]:
    """What waits for resources: the bundles of each placement group, and what single tasks and actors ask for."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    found = get_cluster_resource_state(worker.global_worker.gcs_client)  # type: ignore[attr-defined]
    return (
        [[dict(one.resources_bundle) for one in group.requests] for group in found.pending_gang_resource_requests],
        [dict(one.request.resources_bundle) for one in found.pending_resource_requests],
    )


def node_groups() -> list[NodeGroup]:
    """What the autoscaler may start; nothing on a cluster of fixed size."""
    config = state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [NodeGroup(dict(g.resources), UNLIMITED if g.max_count < 0 else g.max_count) for g in groups]


def session_folder() -> str:
    """Ray's temporary folder on this node."""
    assert worker.global_worker.node
    return str(worker.global_worker.node.get_session_dir_path())


def usable_cores() -> int:
    """Of this node, within the container's quota and the process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, int(utils.get_num_cpus()))
