"""The ranks as a group, which shares small values."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# One node may take far longer than another to download a model. It is the driver that notices a hang.
TIMEOUT = timedelta(days=1)


class Ranks:
    def __init__(self, timeout: timedelta = TIMEOUT) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Small values go over gloo, where they need no device and stall no stream.
        self._control = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values
