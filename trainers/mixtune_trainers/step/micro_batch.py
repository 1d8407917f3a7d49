"""The step's input: the examples of one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray


class Tokens(Protocol):
    """An example. `loss_mask[i]` says that token i is a target; the first token never is."""

    @property
    def input_ids(self) -> NDArray[np.int32]: ...

    @property
    def loss_mask(self) -> NDArray[np.bool_]: ...


class Example(NamedTuple):
    input_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]


def filler(length: int = 2) -> Example:
    """An example without targets. It runs the whole graph and adds exactly zero to every gradient."""
    return Example(np.zeros(length, np.int32), np.zeros(length, np.bool_))


# A named tuple, because DeepSpeed looks into a module's arguments and warns about any other class.
class MicroBatch(NamedTuple):
    examples: tuple[Tokens, ...]
    device: torch.device

    @classmethod
    def pack(cls, examples: Sequence[Tokens], device: torch.device | str) -> "MicroBatch":
        """No examples make a filler, for a rank that has to keep step with the others."""
        return cls(tuple(examples), torch.device(device))
