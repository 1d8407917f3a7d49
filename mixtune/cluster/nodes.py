"""Running a function on each node of the connected Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixtune.cluster.capacity import Resources
from mixtune.cluster.state import total_resources

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Resources


def live_nodes() -> list[Node]:
    usable = total_resources()
    return [
        Node(node["NodeID"], f"{node['NodeManagerHostname']} ({node['NodeName']})", usable[node["NodeID"]])
        for node in ray.nodes()
        if node["NodeID"] in usable
    ]


def on_each(nodes: list[Node], seconds: float, function: Callable[..., T], *arguments: Any) -> list[T | RayError]:
    """Each node's result, or why it gave none in time. It takes no resource, so a full node answers too."""
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(function)
    pinned = (task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)) for node in nodes)
    answers = [on_node.remote(*arguments) for on_node in pinned]
    ray.wait(answers, num_returns=len(answers), timeout=seconds)
    results: list[T | RayError] = []
    for answer in answers:
        try:
            results.append(ray.get(answer, timeout=0.1))
        except RayError as error:
            ray.cancel(answer, force=True)
            results.append(error)
    return results
