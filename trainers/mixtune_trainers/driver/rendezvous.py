"""Forms the process group of a Ray Train worker."""

import os
import socket
import uuid

import ray
import ray.train
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from mixtune.cluster.state import session_folder
from mixtune_trainers.driver.link import Link
from mixtune_trainers.driver.worker_process import own_gpu
from mixtune_trainers.training.group import TIMEOUT


def join_group(link: Link, device: str) -> None:
    """Does the work of Ray's torch backend, whose rendezvous would listen on every interface of the machine."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    local_rank = own_gpu() if device == "gpu" else context.get_local_rank()
    if device == "gpu":
        torch.cuda.set_device(local_rank)
    store = _rendezvous(link, rank, size)
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
    )
    backend = "nccl" if device == "gpu" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)


def _rendezvous(link: Link, rank: int, size: int) -> Store:
    address = ray.util.get_node_ip_address()
    if address in ("127.0.0.1", "::1"):
        # All on one machine. A TCP store would ask the DNS server for the name of 127.0.0.1.
        if rank == 0:
            link.publish("rendezvous", os.path.join(session_folder(), f"mixtune-{uuid.uuid4().hex}"))
        files = FileStore(ray.get(link.lookup("rendezvous")), size)
        files.set_timeout(TIMEOUT)
        return files
    if rank:
        host, port = ray.get(link.lookup("rendezvous"))
        return TCPStore(host, port, size, is_master=False, timeout=TIMEOUT)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    link.publish("rendezvous", (address, port))
    return TCPStore(address, port, size, is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach())
