"""The step on fake tensors, which have shapes and no values, and a tally of the memory that tensors take."""

import copy
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mixtune_data.batch import Example
from mixtune_trainers.sizing.layout import DeviceKind
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig


class Tally(TorchDispatchMode):
    """The bytes of the tensors, real or fake, that were made inside and still live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self._peak = 0

    def take_peak(self) -> int:
        """The most since the last call."""
        peak, self._peak = self._peak, self.live
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = [one for one in (result if isinstance(result, tuple | list) else [result]) if isinstance(one, Tensor)]
        if made:
            given = [one.untyped_storage() for one in (*args, *(kwargs or {}).values()) if isinstance(one, Tensor)]
            for storage in (one.untyped_storage() for one in made):
                if not any(storage is other for other in given):
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._free, storage.nbytes())
            self._peak = max(self._peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size


class FakeStep:
    """A copy of a model in bf16, as the engine would build it. Modules in `replaced` are not copied."""

    def __init__(
        self,
        model: nn.Module,
        device: DeviceKind,
        shortcuts: frozenset[Shortcut],
        *,
        flash: bool,
        checkpointing: bool = False,
        replaced: Mapping[nn.Module, nn.Module] | None = None,
    ) -> None:
        self._mode, self._device = FakeTensorMode(allow_non_fake_inputs=True), device
        replaced = replaced or {}
        left_out = {id(parameter) for module in replaced for parameter in module.parameters()}
        adapted = any(isinstance(module, LoraLayer) for module in model.modules())
        copies: dict[int, Any] = {id(module): other for module, other in replaced.items()}
        with self._mode:
            for buffer in model.buffers():
                copies[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype)
            for real in (parameter for parameter in model.parameters() if id(parameter) not in left_out):
                dtype = torch.float32 if adapted and real.requires_grad else torch.bfloat16
                copies[id(real)] = nn.Parameter(torch.empty(real.shape, dtype=dtype), real.requires_grad)
        settings = StepConfig(shortcuts, torch.bfloat16, flash, activation_checkpointing=checkpointing)
        self.step = Step(copy.deepcopy(model, copies), settings).train()

    def run(self, lengths: list[int], tally: Tally, *, first_target: int = 1) -> None:
        """Forward and backward. Gradients are dropped as they arrive: their sum is no part of a pass."""
        for parameter in self.step.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
        examples = [
            Example("", np.full(n, row, np.int32), np.arange(n) >= first_target) for row, n in enumerate(lengths)
        ]
        with self._mode, _as_if_on_gpu() if self._device == "gpu" else nullcontext(), tally, torch.enable_grad():
            output = self.step(MicroBatch(examples, summed=True))
            (output.balancing - output.log_probs.sum()).backward()


@contextmanager
def _as_if_on_gpu() -> Iterator[None]:
    """The step picks its kernels by `is_cpu`. Autograd takes fake CUDA tensors only where there is a GPU."""
    with mock.patch.object(FakeTensor, "is_cpu", False, create=True):
        yield
