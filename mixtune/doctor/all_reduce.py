"""Times an all-reduce between nodes, with one rank on each, and learns which network NCCL chose for it."""

import os
import re
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mixtune.cluster.capacity import DeviceKind
from mixtune.cluster.network import name_gloo_interface
from mixtune.doctor.facts import AllReduce
from mixtune_service.reasons import cause_in

_BYTES = {"cpu": 16 << 20, "gpu": 512 << 20}
_ROUNDS = 5
_SECONDS = 120


def measure(kind: DeviceKind, group: PlacementGroup) -> AllReduce:
    nodes = group.bundle_count
    actor: Any = ray.remote(num_cpus=int(kind == "cpu"), num_gpus=int(kind == "gpu"))(_Rank)
    ranks = [
        actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, n)).remote() for n in range(nodes)
    ]
    try:
        address = ray.get(ranks[0].listen.remote(), timeout=_SECONDS)
        runs = [rank.run.remote(kind, address, n, nodes) for n, rank in enumerate(ranks)]
        results: list[AllReduce] = ray.get(runs, timeout=2 * _SECONDS)
    except RayError as error:
        return AllReduce(kind=kind, nodes=nodes, error=cause_in(str(error)))
    return min(results, key=lambda result: result.bytes_per_second)


def network_in(nccl_log: str) -> str:
    """NCCL and RCCL tell this only in their log."""
    found = re.search(r"Using network (.+)", nccl_log)
    return found[1].strip() if found else "an unknown network"


class _Rank:
    def listen(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return host, self._listener.getsockname()[1]

    def run(self, kind: DeviceKind, address: tuple[str, int], rank: int, nodes: int) -> AllReduce:
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log.name)
            self._join(kind, address, rank, nodes)
            seconds = _time_one_round(kind)
            network = network_in(log.read()) if kind == "gpu" else "TCP"
        # Bus bandwidth, which a link's rated speed bounds: a ring sends each byte 2 (n - 1) / n times.
        speed = 2 * (nodes - 1) / nodes * _BYTES[kind] / seconds
        has_rdma = any(Path("/sys/class/infiniband").glob("*"))
        return AllReduce(kind=kind, nodes=nodes, bytes_per_second=speed, network=network, has_rdma=has_rdma)

    def _join(self, kind: DeviceKind, address: tuple[str, int], rank: int, nodes: int) -> None:
        from torch.distributed import TCPStore, init_process_group  # type: ignore[attr-defined]

        from mixtune_trainers.training.group import Ranks

        name_gloo_interface(ray.util.get_node_ip_address())
        timeout, listener = timedelta(seconds=_SECONDS), self._listener.detach() if rank == 0 else None
        store = TCPStore(*address, nodes, is_master=rank == 0, timeout=timeout, master_listen_fd=listener)
        backend = "nccl" if kind == "gpu" else "gloo"
        init_process_group(backend, store=store, rank=rank, world_size=nodes, timeout=timeout)
        Ranks(timeout).gather(rank)  # Over the gloo group that a run's workers have beside NCCL's.


def _time_one_round(kind: DeviceKind) -> float:
    import torch
    import torch.distributed as dist

    values = torch.zeros(_BYTES[kind] // 4, device="cuda" if kind == "gpu" else "cpu")

    def timed() -> float:
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # Waits for the device.
        return time.perf_counter() - started

    timed()  # The first one sets up the connections.
    return sorted(timed() for _ in range(_ROUNDS))[_ROUNDS // 2]
