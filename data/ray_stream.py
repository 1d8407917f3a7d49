"""A source as a Ray Data stream: one task reads raw windows in order, and several tokenise them.

Ray's own readers load a compressed file whole and let Arrow retype users' rows, hence a Datasource of our own. Each
block is one pickled window. Tasks ask for no CPU, because training workers may hold them all; their number bounds them.
"""

import logging
import os
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow
import ray
from ray.data import DataContext, Dataset, Datasource, ExecutionResources, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from mixtune.data.examples.encoder import Encoder, Recipe
from mixtune.data.ray_tasks import encode_block, read_blocks
from mixtune.data.rows.windows import WINDOW_BYTES, Reading
from mixtune.data.streams import Blocks

MAX_TASKS = 8
_WINDOWS_AHEAD_PER_TASK = 6


class _Windows(Datasource):
    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._reading = reading

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        reading = self._reading
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(lambda: read_blocks(reading), unknown)]


def ray_stream(reading: Reading, encoder: Encoder, recipe: Recipe) -> Blocks:
    tasks = max(1, min(MAX_TASKS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_TASKS))
    with DataContext.current(_context(tasks)):
        dataset = ray.data.read_datasource(_Windows(reading), override_num_blocks=1, num_cpus=0).map_batches(
            encode_block,
            fn_args=([ray.put(encoder.backend)], encoder.facts, recipe),
            batch_size=None,
            batch_format="pyarrow",
            compute=TaskPoolStrategy(size=tasks),
            num_cpus=0,
        )
    for item in _items(dataset):
        if isinstance(item, Exception):
            raise item
        yield item


def _items(dataset: Dataset) -> Iterator[Any]:
    for bundle in dataset.iter_internal_ref_bundles():
        for reference in bundle.block_refs:
            table: pyarrow.Table = ray.get(reference)
            yield from (pickle.loads(item.as_buffer()) for item in table["item"])


def _context(tasks: int) -> DataContext:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = DataContext.get_current().copy()
    context.execution_options.preserve_order = True
    # This is what bounds the read-ahead, and with it memory.
    limit = tasks * _WINDOWS_AHEAD_PER_TASK * WINDOW_BYTES
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=limit)
    context.target_max_block_size = 1  # pass each window on by itself, at once
    context.execution_no_progress_timeout_s = -1  # a source with a small share is rightly idle for hours
    context.enable_progress_bars = context.print_on_execution_start = False
    return context
