"""What the tasks of a Ray Data stream run. An error travels as an item, so it arrives at its place in the order."""

import os
import pickle
from typing import Any

import pyarrow
import ray

from mixtune.errors import UserError
from mixtune_data.examples.codec import TokenizerFacts
from mixtune_data.examples.encoder import Encoder, Recipe
from mixtune_data.rows.windows import Window
from mixtune_data.streams import Block, encode_window

_encoders: dict[str, Encoder] = {}


def to_block(*items: Any) -> pyarrow.Table:
    """Pickled, since Arrow would infer types for users' rows."""
    pool = pyarrow.system_memory_pool()  # Arrow's own keeps what each thread has freed.
    return pyarrow.table({"item": pyarrow.array(map(pickle.dumps, items), pyarrow.large_binary(), memory_pool=pool)})


def from_block(block: pyarrow.Table) -> list[Any]:
    return [pickle.loads(item.as_buffer()) for item in block["item"]]


def encode_block(
    table: pyarrow.Table, backend: "list[ray.ObjectRef[bytes]]", facts: TokenizerFacts, recipe: Recipe
) -> pyarrow.Table:
    """The tokenizer comes as a reference inside a list, so that a process fetches and builds it once."""
    os.environ.setdefault("RAYON_NUM_THREADS", "2")  # The second fills another task's pause.
    key = backend[0].hex()
    if key not in _encoders:
        if len(_encoders) > 8:
            _encoders.clear()
        content = ray.get(backend[0])
        same = (encoder for encoder in _encoders.values() if (encoder.facts, encoder.backend) == (facts, content))
        _encoders[key] = next(same, None) or Encoder(content, facts)
    return to_block(*(_encoded(window, _encoders[key], recipe) for window in from_block(table)))


def _encoded(window: Window, encoder: Encoder, recipe: Recipe) -> Block | UserError:
    try:
        return encode_window(window, encoder, recipe)
    except UserError as error:
        return error
