"""Run the engine in processes of its own, without Ray. They are forked, so the caller must hold no tensors."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from mixtune.spec import JobSpec, parse_spec
from mixtune_data.batch import Example
from mixtune_trainers.step.process import tune_process


def on_workers(workers: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each worker's `function(*args)`, in one gloo group on loopback."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(workers, context) as pool:
        results = [pool.submit(_worker, rank, workers, folder, function, *args) for rank in range(workers)]
        return [result.result() for result in results]


def _worker(rank: int, workers: int, folder: str, function: Callable[..., Any], *args: Any) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    tune_process(threads=1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
    result = function(*args)
    dist.barrier()
    return result


def save_random_model(folder: Path, architecture: str, config: dict[str, Any]) -> None:
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **config)).to(torch.bfloat16).save_pretrained(
        folder
    )


def job(model: Path, **sections: Any) -> JobSpec:
    """A spec whose source is never read."""
    return parse_spec({"model": str(model), "sources": [{"name": "random", "path": "none.jsonl"}], **sections})


def random_example(tokens: int, seed: int = 0) -> Example:
    return Example(
        "random", np.random.default_rng(seed).integers(256, size=tokens, dtype=np.int32), np.arange(tokens) > 0
    )
