"""Fake CUDA tensors, forward and backward, on a build of torch without CUDA.

They have a shape, a type and a device, take CUDA's autocast, and refuse to meet a tensor on the CPU.
"""

import copy
import ctypes
import heapq
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import GraphExecGroup

CUDA = torch.device("cuda:0")
_CUDA_SLOT, _META_SLOT = 1, 14  # In c10::DeviceType.


@contextmanager
def fake_cuda():
    """Lends CUDA the meta device's guard, which does nothing. Without one, torch aborts the process."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * (_META_SLOT + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own = guards[_CUDA_SLOT]
    guards[_CUDA_SLOT] = own or guards[_META_SLOT]
    try:
        with (
            mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
            mock.patch("torch.cuda.is_bf16_supported", return_value=True),
            mock.patch("torch.Tensor.pin_memory", torch.Tensor.clone),
        ):
            yield FakeTensorMode(allow_non_fake_inputs=True)
    finally:
        guards[_CUDA_SLOT] = own


def on_fake_cuda(model, mode, dtype):
    """As the engine has it: in `dtype`, but for adapters and buffers."""
    with mode:
        copies = {id(one): torch.empty(one.shape, dtype=one.dtype, device=CUDA) for one in model.buffers()}
        for name, one in model.named_parameters():
            empty = torch.empty(one.shape, dtype=torch.float32 if "lora_" in name else dtype, device=CUDA)
            copies[id(one)] = torch.nn.Parameter(empty, one.requires_grad)
    return copy.deepcopy(model, copies)


class Kernels(TorchDispatchMode):
    """Notes which operators ran, and refuses mixed types where a GPU's kernel would and a fake tensor does not."""

    _OF_ONE_TYPE = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm", "_varlen_attn", "_varlen_attn_backward")

    def __init__(self):
        super().__init__()
        self.ran = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ran.add(name := func._opname)
        if name in (*self._OF_ONE_TYPE, "_fused_rms_norm_backward"):
            floats = [one for one in args[:4] if isinstance(one, torch.Tensor) and one.is_floating_point()]
            dtypes = {one.dtype for one in (floats if name in self._OF_ONE_TYPE else [*args[:2], args[4]])}
            assert len(dtypes) == 1, f"{name} got {dtypes}"
        return func(*args, **kwargs or {})


@torch.no_grad()
def backward(loss):
    """Returns the parameters that get a gradient. torch's engine would want a CUDA stream for each of its nodes."""
    root, reached = loss.grad_fn, set()
    waiting, queue = {root: {0: torch.ones_like(loss)}}, [(0, 0, root)]
    with GraphExecGroup():
        while queue:  # A node is younger than those that it hands a gradient to.
            node = heapq.heappop(queue)[2]
            for (target, slot), gradient in _handed_on(node, waiting.pop(node)):
                expected = target._input_metadata[slot]
                assert gradient.device == CUDA, f"{node.name()} gave a gradient on {gradient.device}"
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                if hasattr(target, "variable"):
                    reached.add(target.variable)
                    continue
                if target not in waiting:
                    heapq.heappush(queue, (-target._sequence_nr(), id(target), target))
                waiting.setdefault(target, {})[slot] = gradient
    return reached


def _handed_on(node, given):
    gradients = [
        given[slot] if slot in given else torch.zeros(one.shape, dtype=one.dtype, device=CUDA)
        for slot, one in enumerate(node._input_metadata)
    ]
    ours = isinstance(node, BackwardCFunction)
    results = node.apply(*gradients) if ours else node(*gradients)
    results, edges = results if isinstance(results, tuple) else (results,), node.next_functions
    if ours:  # It answers for every argument, and has edges only for tensors.
        results = [result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in edges if edge[0] is not None]
    return [(edge, one) for edge, one in zip(edges, results, strict=True) if edge[0] is not None and one is not None]
