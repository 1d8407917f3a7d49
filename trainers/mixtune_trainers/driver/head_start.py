"""Has Ray start an attempt's processes early, so that they import their libraries while the driver does its checks.

They hold no CPU or GPU, and are no workers yet: Ray gives an idle process to the next actor that has its environment.
Where it does not, the actor starts a new one, and only time is lost. The request and the hook are private to Ray.
"""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import grpc
import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._private.grpc_utils import init_grpc_channel
from ray._private.ray_constants import GLOBAL_GRPC_OPTIONS, WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

from mixtune.cluster.capacity import Need

_TRAIN_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The driver watches for draining nodes itself.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # Ray Train would set this itself.
}
# Huge pages, where the kernel gives them only on request. glibc reads this as the process starts.
CPU_MEMORY_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_OWN_ACTORS = 2  # The link and the feeder.
_TRAIN_ACTORS = 3  # The controller, its barrier, and its cleaner of placement groups.
_IDLE_SECONDS = 60
_ANSWER_SECONDS = 2


def worker_env(need: Need) -> dict[str, str]:
    """A GPU worker imports nothing ahead: CUDA reads the visible devices once, before Ray would have assigned them."""
    if need.kind != "cpu":
        return {}
    return {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "mixtune_trainers.imports.import_worker", **CPU_MEMORY_ENV}


def start_ahead(need: Need, worker_nodes: Sequence[str]) -> None:
    """Also sets the variables that Ray Train reads. `worker_nodes` has a node for each worker whose place is known."""
    from ray.train.v2._internal.constants import get_env_vars_to_propagate

    for key, value in _TRAIN_ENV.items():
        os.environ.setdefault(key, value)
    train_env, here = get_env_vars_to_propagate(), ray.get_runtime_context().get_node_id()
    for node, count in Counter(worker_nodes).items():
        _prestart(node, train_env | worker_env(need), count)
    _prestart(here, train_env, _TRAIN_ACTORS)
    _prestart(here, {}, _OWN_ACTORS)


def _prestart(node_id: str, variables: Mapping[str, str], count: int) -> None:
    context = ray.get_runtime_context()
    environment = json.loads(context.get_runtime_env_string())
    if variables:
        environment["env_vars"] = {**environment.get("env_vars", {}), **variables}
    # Environments are compared as text, and this is how Ray writes an actor's.
    text = json.dumps(environment, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    request = node_manager_pb2.PrestartWorkersRequest(  # type: ignore[attr-defined]
        job_id=bytes.fromhex(context.get_job_id()),
        runtime_env_info={"serialized_runtime_env": text if variables else context.get_runtime_env_string()},
        keep_alive_duration_secs=_IDLE_SECONDS,
        num_workers=count,
    )
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    address = build_address(node["NodeManagerAddress"], node["NodeManagerPort"])
    with suppress(grpc.RpcError), init_grpc_channel(address, GLOBAL_GRPC_OPTIONS) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=_ANSWER_SECONDS)
