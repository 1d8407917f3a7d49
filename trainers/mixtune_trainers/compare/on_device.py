"""Work that needs a device of the cluster. The driver's node may have none, or only those of other jobs."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray

from mixtune.cluster.capacity import Need
from mixtune.cluster.state import usable_cores
from mixtune.errors import RunError, UserError

T = TypeVar("T")


def on_device(work: Callable[[], T], need: Need, on_wait: Callable[[], None] = lambda: None) -> T:
    """In a process of its own, which ends with it. `on_wait` is called every few seconds."""
    gpus = int(need.kind == "gpu")
    options: dict[str, Any] = {"num_gpus": gpus, "num_cpus": 1 - gpus, "accelerator_type": need.accelerator}
    function: Any = ray.remote(max_retries=0, max_calls=1, **options)(_attempt)
    task = function.remote(work)
    try:
        while not ray.wait([task], timeout=5)[0]:
            on_wait()
        outcome: T | UserError = ray.get(task)
    except ray.exceptions.RayError as error:
        raise RunError(f"Its worker ended: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.cancel(task, force=True)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def _attempt(work: Callable[[], T]) -> T | UserError:
    from mixtune_trainers.step.process import tune_process

    tune_process(usable_cores())
    try:
        return work()
    except UserError as error:
        return error
