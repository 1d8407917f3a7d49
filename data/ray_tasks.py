"""What the tasks of a Ray Data stream run. An error travels as an item, so it arrives at its place in the order."""

import os
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow
import ray

from mixtune.data.examples.codec import TokenizerFacts
from mixtune.data.examples.encoder import Encoder, Recipe
from mixtune.data.rows.windows import Reading
from mixtune.data.streams import encode_window
from mixtune.errors import RunError, UserError

_encoders: dict[str, Encoder] = {}


def _block(items: list[Any]) -> pyarrow.Table:
    return pyarrow.table({"item": pyarrow.array(map(pickle.dumps, items), pyarrow.large_binary())})


def read_blocks(reading: Reading) -> Iterator[pyarrow.Table]:
    try:
        for window in reading.windows():
            yield _block([window])
    except (UserError, RunError) as error:
        yield _block([error])


def encode_block(
    table: pyarrow.Table, backend: "list[ray.ObjectRef[bytes]]", facts: TokenizerFacts, recipe: Recipe
) -> pyarrow.Table:
    """The tokenizer comes as a reference inside a list, so that a process fetches and builds it once."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the tasks are the parallelism
    key = backend[0].hex()
    if key not in _encoders:
        if len(_encoders) > 8:
            _encoders.clear()
        content = ray.get(backend[0])
        same = (encoder for encoder in _encoders.values() if (encoder.facts, encoder.backend) == (facts, content))
        _encoders[key] = next(same, None) or Encoder(content, facts)
    return _block([_encoded(pickle.loads(item.as_buffer()), _encoders[key], recipe) for item in table["item"]])


def _encoded(item: Any, encoder: Encoder, recipe: Recipe) -> Any:
    try:
        return item if isinstance(item, Exception) else encode_window(item, encoder, recipe)
    except UserError as error:
        return error
