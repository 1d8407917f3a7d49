"""Phi's RoPE, which takes other frequencies for all of a call once one position lies beyond the original length.

A pack without such an example is right as it is. In another, each row must get the frequencies of its own example.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixtune_trainers.step.packing import Pack, to_device


@dataclass(frozen=True)
class LongRope:
    module: nn.Module
    original_length: int

    @staticmethod
    def of(decoder: nn.Module) -> "LongRope | None":
        module: Any = next((one for one in decoder.modules() if getattr(one, "rope_type", None) == "longrope"), None)
        if module is None:
            return None
        return LongRope(module, module.config.rope_parameters["original_max_position_embeddings"])

    @contextmanager
    def by_example(self, pack: Pack, part: int) -> Iterator[None]:
        """For a pack that is not trimmed. `part` is the rank among the workers that share its row."""
        lengths, rows = pack.segments.queries, pack.input_ids.shape[1]
        (own_lengths,) = to_device([np.repeat(lengths, lengths)[part * rows :][:rows]], pack.input_ids.device)
        forward = self.module.forward
        self.module.forward = partial(self._angles, forward, own_lengths[:, None] > self.original_length)
        try:
            yield
        finally:
            self.module.forward = forward

    def _angles(
        self, forward: Callable[..., tuple[Tensor, ...]], is_long: Tensor, hidden: Tensor, position_ids: Tensor
    ) -> tuple[Tensor, ...]:
        short = forward(hidden, position_ids.clamp(max=self.original_length - 1))
        long = forward(hidden, F.pad(position_ids, (0, 1), value=self.original_length))
        return tuple(torch.where(is_long, far[:, :-1], near) for far, near in zip(long, short, strict=True))
