"""A round of documents through Ray Data."""

import logging

import pyarrow
import ray

from mixtune_data.documents.document import Document, Original
from mixtune_data.documents.isolation import extract_apart
from mixtune_data.ray_tasks import from_block, to_block

_BLOCKS_PER_TASK = 4


def tasks_for(most: int) -> int:
    """One for each of the cluster's CPUs, or none if it is one machine."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return 0 if len(nodes) == 1 else min(most, int(sum(node["Resources"].get("CPU", 0) for node in nodes)))


def on_ray_data(originals: list[Original], tasks: int) -> list[Document]:
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    size = -(-len(originals) // (_BLOCKS_PER_TASK * tasks))
    blocks = [to_block(*originals[start : start + size]) for start in range(0, len(originals), size)]
    dataset = ray.data.from_blocks(blocks).map_batches(
        _extract_block,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=tasks),
        num_cpus=0,  # other jobs' workers may hold them all
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    return [document for block in dataset.to_arrow_refs() for document in from_block(ray.get(block))]


def _extract_block(block: pyarrow.Table) -> pyarrow.Table:
    return to_block(*map(extract_apart, from_block(block)))
