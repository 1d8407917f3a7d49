"""The engine as a Ray actor. It takes its device outside a placement group, so the queue counts that as free."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group_table

from mixtune.cluster import state
from mixtune.cluster.capacity import DeviceKind, Need, accelerators
from mixtune.errors import RunError
from mixtune.runs.chat import ChatTask, Failure, Reply, Weights
from mixtune_trainers.serving.replica import Rival
from mixtune_trainers.serving.rivals import ClusterView

_LOAD_SECONDS, _STEP_SECONDS = 3600, 600


class ChatModel:
    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def load(self, weights: Weights, kind: DeviceKind) -> Failure | None:
        import torch

        from mixtune_trainers.serving.engine import Engine, failure_of
        from mixtune_trainers.step.process import tune_process

        tune_process(int(os.environ.get("MIXTUNE_THREADS") or state.usable_cores()))
        try:
            self._engine = Engine(weights, torch.device("cuda" if kind == "gpu" else "cpu"))
        except Exception as error:
            return failure_of(error)
        return None

    def advance(self, added: Mapping[int, ChatTask], cancelled: Collection[int]) -> list[tuple[int, Reply]]:
        return self._engine.advance(added, cancelled)


class RayWorker:
    def __init__(self, need: Need) -> None:
        self._need = need
        self._actor: Any = None
        self._node: str | None = None
        self._head = ray.get_runtime_context().get_node_id()
        self.head_address: str = ray.util.get_node_ip_address()

    async def place(self, on_wait: Callable[[str | None], None]) -> None:
        need = self._need
        while (view := await asyncio.to_thread(_view)).job_needs(need):
            on_wait(f"It needs 1 x {need}, and a job waits for those that are free.")
            await asyncio.sleep(1)
        bundle = need.bundle
        options: dict[str, Any] = {"num_cpus": bundle.pop("CPU", 0), "num_gpus": bundle.pop("GPU", 0)}
        self._actor = ray.remote(ChatModel).options(resources=bundle, **options).remote()
        placed = asyncio.ensure_future(self._actor.node.remote())
        is_short = not need.count(view.free)
        while not placed.done():
            lack = "the cluster is starting a node" if view.can_grow(need) else "none of the cluster's is free"
            on_wait(f"It needs 1 x {need}, and {lack}." if is_short else None)
            await asyncio.wait([placed], timeout=2)
            view = await asyncio.to_thread(_view)
            is_short = not need.count(view.free) and any(map(need.fits, view.waiting_others))
        self._node = placed.result()
        types = accelerators([state.total_resources().get(self._node, {})]) if need.kind == "gpu" else []
        self._need = Need(need.kind, next(iter(types), None))

    async def load(self, weights: Weights) -> Failure | None:
        try:
            failure: Failure | None = await _result(self._actor.load.remote(weights, self._need.kind), _LOAD_SECONDS)
        except RunError as error:
            return Failure(cause="model", message=f"{error} Its node may be short of memory.")
        return failure

    async def advance(self, added: Mapping[int, ChatTask], cancelled: Collection[int]) -> list[tuple[int, Reply]]:
        return list(await _result(self._actor.advance.remote(added, cancelled), _STEP_SECONDS))

    async def rival(self) -> Rival | None:
        return await asyncio.to_thread(self._rival)

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)

    def _rival(self) -> Rival | None:
        if {self._head, self._node} & state.draining_nodes().keys():
            return "job"  # As urgent: a head that is replaced waits for its jobs to end.
        if self._node is None or not any(state.pending_demand()):
            return None
        view = _view()
        return "job" if view.job_needs(self._need) else "other" if view.other_needs(self._need) else None


async def _result(call: Any, seconds: float) -> Any:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError:
        raise RunError(f"The model's process gave no answer for {seconds // 60} minutes.") from None
    except RayError as error:
        raise RunError(f"The model's process ended ({str(error).strip().splitlines()[-1]}).") from None


def _view() -> ClusterView:
    nodes, (jobs, others) = state.total_resources(), state.pending_demand()
    unreserved = {node: Counter(resources) for node, resources in nodes.items()}
    for group in placement_group_table().values() if jobs else ():
        for index, bundle in group["bundles"].items() if group["state"] == "CREATED" else ():
            unreserved.get(group["bundles_to_node_id"][index], Counter()).subtract(bundle)
    free, groups = state.free_resources(), state.node_groups()
    return ClusterView(list(nodes.values()), free, list(unreserved.values()), groups, jobs, others)
