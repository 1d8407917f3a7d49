"""A source as a Ray Data stream: raw windows are read here, in order, and tokenised by parallel tasks.

The stream runs in rounds: one is consumed, the next tokenised and the third read. That is what bounds its memory.
Ray's own backpressure cannot: it releases a long read task whenever the next stage stands idle, as it does while a
model trains. Ray's readers would also load a compressed file whole, and let Arrow retype users' rows.

This process tokenises the first window itself, before the tasks start and compete for the cores. It also takes
one task's share of each round, which fills the pauses between rounds and saves the 200 MB of a process.
"""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import ray

from mixtune.errors import RunError, UserError
from mixtune_data.examples.encoder import Encoder, Recipe
from mixtune_data.ray_tasks import encode_block, from_block, to_block
from mixtune_data.rows.windows import Window
from mixtune_data.streams import Block, Blocks, encode_window

MAX_TASKS = 8
# Rounds start at one window a task and double up to this, so that a short run tokenises little that it never uses.
_MAX_WINDOWS_PER_TASK = 6

_Read = tuple[list[Window], list[Exception]]
_Item = Window | Block | Exception


def encode_in_tasks(first: Window, later: Iterator[Window], encoder: Encoder, recipe: Recipe) -> Blocks:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tasks = min(max(cores - 1, 1), MAX_TASKS)
    ready: list[_Item] = [encode_window(first, encoder, recipe)]
    backend = ray.put(encoder.backend)
    share = 1
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as runner:
        read = reader.submit(_read, islice(later, share * (tasks + 1)))
        while ready:
            coming = runner.submit(_round, read, [backend], encoder, recipe, tasks)
            share = min(2 * share, _MAX_WINDOWS_PER_TASK)
            read = reader.submit(_read, islice(later, share * (tasks + 1)))
            for item in ready:
                if isinstance(item, Exception):
                    raise item
                yield encode_window(item, encoder, recipe) if isinstance(item, Window) else item
            ready = coming.result()


def _read(windows: Iterator[Window]) -> _Read:
    """An error in reading comes after the windows before it, so that a run stops at the same step every time."""
    read = []
    try:
        for window in windows:
            read.append(window)
    except (UserError, RunError) as error:
        return read, [error]
    return read, []


def _round(
    read: Future[_Read], backend: "list[ray.ObjectRef[bytes]]", encoder: Encoder, recipe: Recipe, tasks: int
) -> list[_Item]:
    """This process's share comes back as it was read."""
    import ray.data  # It takes a second or two, for which the first window need not wait.

    windows, failure = read.result()
    if not windows:
        return [*failure]
    kept = len(windows) // (tasks + 1)
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_blocks([to_block(window) for window in windows[kept:]]).map_batches(
        encode_block,
        fn_args=(backend, encoder.facts, recipe),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=min(tasks, len(windows) - kept)),
        num_cpus=0,  # the training workers may hold them all
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    encoded = [item for block in dataset.to_arrow_refs() for item in from_block(ray.get(block))]
    return [*windows[:kept], *encoded, *failure]
