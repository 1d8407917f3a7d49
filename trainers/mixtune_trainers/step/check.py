"""At load time, find the shortcuts that agree with the model's own forward pass, and the kernels that work here."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mixtune_data.balance import MIN_SHARED_TOKENS
from mixtune_data.batch import Example
from mixtune_trainers.step.attention import Attend, PackedAttention
from mixtune_trainers.step.kernels import EAGER, Kernels, by_torch_compile
from mixtune_trainers.step.miniature import VOCABULARY, miniature
from mixtune_trainers.step.native.kernels import native
from mixtune_trainers.step.native.library import cpu_flags
from mixtune_trainers.step.packing import pack_examples
from mixtune_trainers.step.products import Weights
from mixtune_trainers.step.shortcuts import NEED_PACKING, Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig

_CPU = torch.device("cpu")

# Relative errors. Rounding stays under a tenth of these, and a wrong formula on the miniature goes far beyond them.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Many models have their own variant of these, and the details of the mismatch would not help a user.
_BLOCKS = (Shortcut.MLP, Shortcut.SELF_ATTENTION)


class CheckResult(NamedTuple):
    accepted: frozenset[Shortcut]
    refused: dict[Shortcut, str]  # with the reason


def check_shortcuts(model: nn.Module, device: torch.device = _CPU) -> CheckResult:
    """Compare losses and gradients on a miniature of `model`: on the CPU, and again on `device` with its kernels."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            small = miniature(model)
            verdict = _sift(small, frozenset(Shortcut), _TOLERANCE[torch.float32])
            if device.type == "cpu":
                return verdict
            # A GPU may be set to multiply fp32 as TF32, which rounds as fp16 does.
            accepted, refused = _sift(small.to(device), verdict.accepted, _TOLERANCE[torch.float16])
        except Exception as error:  # Any model's code may run here, and the plain path needs no check.
            reason = f"a small copy of the model could not be run ({_describe(error)})"
            return CheckResult(frozenset(), dict.fromkeys((Shortcut.PACKING, Shortcut.CHUNKED_LOSS), reason))
        return CheckResult(accepted, verdict.refused | refused)


def _sift(small: nn.Module, candidates: frozenset[Shortcut], tolerance: float) -> CheckResult:
    """Try all candidates together, and failing that add them one at a time."""
    expected = _losses_and_gradients(small, frozenset())

    def fault(shortcuts: frozenset[Shortcut]) -> str | None:
        return _fault(lambda: (_losses_and_gradients(small, shortcuts), expected), tolerance)

    if fault(candidates) is None:
        return CheckResult(candidates, {})
    accepted: frozenset[Shortcut] = frozenset()
    refused = {}
    for shortcut in Shortcut:
        if shortcut not in candidates or (shortcut in NEED_PACKING and Shortcut.PACKING not in accepted):
            continue
        if found := fault(accepted | {shortcut}):
            refused[shortcut] = "this model's own is built differently" if shortcut in _BLOCKS else found
        else:
            accepted |= {shortcut}
    return CheckResult(accepted, refused)


def flash_fault(device: torch.device, dtype: torch.dtype, head_dim: int, *, sinks: bool = False) -> str | None:
    """Why flash attention cannot be used on this device, if it cannot. Tries shared beginnings and a window too."""
    segments = pack_examples(_examples(), device, trim=True).segments
    query, key, value, grad = _random(
        device, dtype, *((1, heads, sum(segments.queries), head_dim) for heads in (4, 2, 2, 4))
    )

    def results(flash: bool, dtype: torch.dtype) -> list[Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (query, key, value)]
        attend: Attend = PackedAttention(segments, flash)
        s_aux = torch.arange(4.0, device=device).requires_grad_() if sinks else None
        outputs = [attend(nn.Identity(), *inputs, None, sliding_window=window, s_aux=s_aux)[0] for window in (None, 5)]
        inputs += [] if s_aux is None else [s_aux]
        return [*outputs, *torch.autograd.grad(outputs, inputs, [grad.transpose(1, 2).to(dtype)] * 2)]

    with torch.enable_grad():
        return _fault(lambda: (results(True, dtype), results(False, torch.float32)), _TOLERANCE[dtype])


def compiled(device: torch.device) -> Kernels:
    flags = cpu_flags() if device.type == "cpu" else None
    return by_torch_compile() if flags is None else native(flags)


def compile_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the compiled kernels cannot be used on this machine, if they cannot."""
    segments = pack_examples(_examples(), device, trim=True).segments
    rows = sum(segments.queries)
    states, cos, sin, gate, up, grad = _random(device, dtype, (rows, 2, 16), *[(rows, 1, 16)] * 2, *[(rows, 40)] * 3)

    def results(kernels: Kernels) -> list[Tensor]:
        gain, inputs = up[0].float(), [one.clone().requires_grad_() for one in (states, cos, sin)]
        normed, inverse_rms = kernels.norm(gate, gain, 1e-5)
        query, key, value = (one.transpose(0, 1)[None] for one in inputs)
        attended, _ = PackedAttention(segments, False, kernels)(nn.Identity(), query, key, value)
        layers, products = [Weights(up[:16], None, up[:2].float(), up[:16, :2].float().contiguous())], kernels.products
        outputs, low = products.outputs(gate, layers, [0.5])
        grad_x, grad_low = products.input_gradient(outputs, layers, [0.5])
        of_weights = products.weight_gradients(outputs, layers, [0.5], [Weights(*[True] * 4)], gate, low, grad_low)
        return [
            kernels.rotate(states, cos, sin[..., :8]),
            kernels.gated(gate, up, "silu"),
            *kernels.gated_backward(grad.clone(), gate, up, "silu"),
            *kernels.cross_entropy(gate.clone(), torch.arange(rows, device=device) % 40, 1.0, None),
            normed,
            kernels.norm_backward(grad, gate, gain, inverse_rms, False)[0],
            products.sum([(gate, up.T)]),
            products.sum([(gate.T, up)]),
            *(one for one in (*outputs, grad_x, *of_weights) if one is not None),
            attended,
            *torch.autograd.grad(attended, inputs, states[None]),
        ]

    with torch.enable_grad():
        return _fault(lambda: (results(compiled(device)), results(EAGER)), _TOLERANCE[dtype])


def _examples() -> list[Example]:
    """Shorter and longer than the miniature's windows. Two begin alike, and one ends in tokens that are no targets."""
    generator = np.random.default_rng(0)
    ids = [generator.integers(3, VOCABULARY // 2, length, dtype=np.int32) for length in (23, 7, 18)]
    ids[2][: MIN_SHARED_TOKENS + 1] = ids[0][: MIN_SHARED_TOKENS + 1]
    targets = [np.r_[3:6, 14:23], np.r_[1:7], np.r_[5:16]]
    return [Example("", row, np.isin(np.arange(len(row)), at)) for row, at in zip(ids, targets, strict=True)]


class _WithoutRounding(TorchFunctionMode):
    """A model that quantises its activations turns the last bit of a sum into an error of percents."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func in (torch.round, Tensor.round) else func(*args, **kwargs or {})


def _losses_and_gradients(small: nn.Module, shortcuts: frozenset[Shortcut]) -> list[Tensor]:
    step = Step(copy.deepcopy(small), StepConfig(shortcuts, device=next(small.parameters()).device)).eval()
    with _WithoutRounding(), torch.compiler.set_stance("force_eager"):
        output = step(MicroBatch(_examples(), summed=True))
    trained = [parameter for parameter in step.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output.log_probs.sum(), trained, materialize_grads=True)
    return [output.log_probs, torch.cat([gradient.flatten() for gradient in gradients])]


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def _fault(trial: Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]], tolerance: float) -> str | None:
    """`trial` gives what was found and what was expected."""
    try:
        pairs = [(found.detach().float(), expected.detach().float()) for found, expected in zip(*trial(), strict=True)]
        worst = float(torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max())
    except Exception as error:  # Whatever goes wrong in a shortcut, the plain path is behind it.
        return _describe(error)
    return None if worst <= tolerance else f"in a trial it changed the results by {worst:.2%}"


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {first_line}"
