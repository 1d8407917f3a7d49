"""A worker's devices and network. CUDA and HIP read their variables once, so this comes before torch is imported."""

import os

import ray

from mixtune.cluster.gpus import CUDA, HIP, amd_gpus, rays_variable
from mixtune.cluster.network import name_gloo_interface


def prepare_process(device: str) -> None:
    name_gloo_interface(ray.util.get_node_ip_address())
    if device == "gpu":
        _share_with_hip()


def own_gpu() -> int:
    """The index of this worker's GPU among those that it sees: its job's on this node, which Ray Train has listed."""
    (own,) = ray.get_runtime_context().get_accelerator_ids()["GPU"]
    return os.environ[CUDA].split(",").index(own)


def _share_with_hip() -> None:
    """Ray Train writes only CUDA's variable, which HIP ignores where its own is set."""
    if rays_variable() == HIP:
        os.environ[HIP] = os.environ[CUDA]
    elif HIP in os.environ and (allowed := amd_gpus()):  # Ray knows nothing of this list, and counts from 0.
        os.environ[HIP] = ",".join(allowed[int(index)] for index in os.environ[CUDA].split(","))
