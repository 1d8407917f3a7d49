"""The Ray job that examines the cluster's nodes, and prints what it found."""

import sys

import ray
from ray.exceptions import GetTimeoutError
from ray.util.placement_group import placement_group

from mixtune.cluster import state
from mixtune.cluster.capacity import Need, accelerators, need_of
from mixtune.cluster.nodes import Node, live_nodes, on_each
from mixtune.doctor import all_reduce
from mixtune.doctor.facts import MARKER, PHASE_MARKER, AllReduce, ClusterSurvey, Machine, Pool
from mixtune.doctor.probes import this_machine
from mixtune.spec import ComputeSpec
from mixtune_service.reasons import cause_in

_NODE_SECONDS = 120
_LEAST_WAIT_SECONDS = 10


def survey(test_file: str, wait: float) -> ClusterSurvey:
    """With `wait`, it asks for two nodes even if the autoscaler must start them, or a job must end first."""
    need = need_of(ComputeSpec(), state.total_resources().values(), state.node_groups())
    free = sum(need.fits(node) > 0 for node in state.free_resources())
    reduced = AllReduce(kind=need.kind)
    if free >= 2 or wait:
        # It is held until this job ends, so that the nodes which it has brought up stay for their examination.
        group = placement_group([need.bundle] * max(2, free), strategy="STRICT_SPREAD")
        _announce(f"Waiting up to {max(wait, _LEAST_WAIT_SECONDS):g} s for two free nodes")
        if group.wait(max(wait, _LEAST_WAIT_SECONDS)):
            _announce("Timing an all-reduce")
            reduced = all_reduce.measure(need.kind, group)
    nodes = live_nodes()
    _announce("Examining the nodes")
    answers = on_each(nodes, _NODE_SECONDS, _examine, test_file, [node.id for node in nodes if "GPU" in node.resources])
    return ClusterSurvey(nodes=list(map(_named, nodes, answers)), pools=_pools(nodes), all_reduce=reduced)


def _announce(phase: str) -> None:
    print(PHASE_MARKER + phase, flush=True)


def _examine(test_file: str, gpu_nodes: list[str]) -> Machine:
    return this_machine(test_file, with_gpus=ray.get_runtime_context().get_node_id() in gpu_nodes)


def _named(node: Node, answer: Machine | Exception) -> Machine:
    if isinstance(answer, Machine):
        return answer.model_copy(update={"name": node.name, "gpus_offered": Need("gpu").fits(node.resources)})
    silent = isinstance(answer, GetTimeoutError)
    return Machine(name=node.name, error=f"no answer in {_NODE_SECONDS} s" if silent else cause_in(str(answer)))


def _pools(nodes: list[Node]) -> list[Pool]:
    up, groups = [node.resources for node in nodes], state.node_groups()
    kinds = accelerators([*up, *(group.resources for group in groups)])
    needs = [*([Need("gpu", kind) for kind in kinds] or [Need("gpu")]), Need("cpu")]
    pools = [Pool(name=str(need), up=need.count(up), ceiling=need.ceiling(up, groups)) for need in needs]
    return [pool for pool in pools if pool.ceiling]


if __name__ == "__main__":
    _announce("Joining the cluster")
    ray.init(log_to_driver=False)
    print(MARKER + survey(sys.argv[1], float(sys.argv[2])).model_dump_json())
