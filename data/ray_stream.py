"""A source as a Ray Data stream: raw windows are read here, in order, and tokenised by parallel tasks.

The stream runs in rounds, one ahead of its consumer, and that is what bounds its memory. Ray's own backpressure
cannot: it releases a long read task whenever the next stage stands idle, as it does while a model trains. Ray's
readers would also load a compressed file whole, and let Arrow retype users' rows.
"""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import ray
import ray.data

from mixtune.data.examples.encoder import Encoder, Recipe
from mixtune.data.ray_tasks import encode_block, from_block, to_block
from mixtune.data.rows.windows import Window
from mixtune.data.streams import Block, Blocks, encode_window
from mixtune.errors import RunError, UserError

MAX_TASKS = 8
# Rounds start at one window a task and double up to this, so that a short run tokenises little that it never uses.
_MAX_WINDOWS_PER_TASK = 8


def encode_in_tasks(first: Window, later: Iterator[Window], encoder: Encoder, recipe: Recipe) -> Blocks:
    """The first window is tokenised in this process, so that training need not wait for the tasks to start."""
    tasks = min(MAX_TASKS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
    backend = ray.put(encoder.backend)
    ready: list[Block | Exception] = [encode_window(first, encoder, recipe)]
    size = tasks
    with ThreadPoolExecutor(1) as background:
        while ready:
            coming = background.submit(_round, islice(later, size), [backend], encoder, recipe, tasks)
            for item in ready:
                if isinstance(item, Exception):
                    raise item
                yield item
            ready, size = coming.result(), min(2 * size, _MAX_WINDOWS_PER_TASK * tasks)


def _round(
    windows: Iterator[Window], backend: "list[ray.ObjectRef[bytes]]", encoder: Encoder, recipe: Recipe, tasks: int
) -> list[Block | Exception]:
    """An error in reading comes after the windows before it, so that a run stops at the same step every time."""
    blocks, failure = [], []
    try:
        for window in windows:
            blocks.append(to_block(window))
    except (UserError, RunError) as error:
        failure.append(error)
    if not blocks:
        return [*failure]
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_blocks(blocks).map_batches(
        encode_block,
        fn_args=(backend, encoder.facts, recipe),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=tasks),
        num_cpus=0,  # the training workers may hold them all
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    return [item for block in dataset.to_arrow_refs() for item in from_block(ray.get(block))] + failure
