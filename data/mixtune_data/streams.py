"""A pass over a source as tokenised windows, in order: in this process, or as a Ray Data stream."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

from mixtune_data.examples.encoder import Encoder, Recipe
from mixtune_data.examples.table import ExampleTable
from mixtune_data.examples.tally import Tally
from mixtune_data.rows.windows import Reading, Window, WindowStart


class Block(NamedTuple):
    start: WindowStart
    table: ExampleTable
    tally: Tally
    kept: list[int]


Blocks = Generator[Block, None, None]
Stream = Callable[[Reading, Encoder, Recipe], Blocks]


def encode_window(window: Window, encoder: Encoder, recipe: Recipe) -> Block:
    return Block(window.start, *encoder.encode(window.rows, recipe))


def local_stream(reading: Reading, encoder: Encoder, recipe: Recipe) -> Blocks:
    with closing(reading.windows()) as windows:
        for window in windows:
            yield encode_window(window, encoder, recipe)


def ray_stream(reading: Reading, encoder: Encoder, recipe: Recipe) -> Blocks:
    """The same blocks as `local_stream`. A source that fits one window has nothing to do in parallel."""
    with closing(reading.windows()) as windows:
        if (first := next(windows, None)) is None:
            return
        if first.is_last:
            yield encode_window(first, encoder, recipe)
        else:
            from mixtune_data.ray_stream import encode_in_tasks

            yield from encode_in_tasks(first, windows, encoder, recipe)


def ray_stream_above(stored_bytes: int) -> Stream:
    """For reading a source to its end: a small one is tokenised before Ray Data's tasks could start."""

    def stream(reading: Reading, encoder: Encoder, recipe: Recipe) -> Blocks:
        is_small = sum(file.size for file in reading.files) <= stored_bytes
        return (local_stream if is_small else ray_stream)(reading, encoder, recipe)

    return stream
