"""Linear layers with their LoRA adapters, forward and backward by hand.

PEFT makes an adapter's output as a tensor of its own, scales it and adds it: three passes over the widest activations,
and as many in the backward pass. Here the products accumulate into one buffer. Layers that read the same input (q, k
and v; gate and up) also share one product with their stacked A matrices, and one buffer for the input's gradient.
The parameters stay PEFT's own, and only generation keeps a copy of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from mixtune_trainers.step.four_bit import quant_state_of, readable
from mixtune_trainers.step.precision import compute_dtype, without_autocast
from mixtune_trainers.step.products import Products, Term, Weights, ranks_of, stacked_a


class Adapter(NamedTuple):
    a: nn.Linear
    b: nn.Linear
    dropout: nn.Module
    scale: float


def adapter_of(module: Any) -> Adapter | None:
    """The adapter of a layer with one plain LoRA. DoRA and other variants keep PEFT's forward pass."""
    if not isinstance(module, LoraLayer) or module.lora_variant or len(module.lora_A) != 1:
        return None
    (name,) = module.lora_A
    a, b = module.lora_A[name], module.lora_B[name]
    if type(a) is not nn.Linear or b.bias is not None or hasattr(module, "parameter_name"):
        return None
    return Adapter(a, b, module.lora_dropout[name], module.scaling[name])


def fusable(module: Any) -> bool:
    """Whether the layer is no more than its weights say: not ternary, and without dropout."""
    if adapter := adapter_of(module):
        return fusable(module.base_layer) and isinstance(adapter.dropout, nn.Identity)
    return type(module) is nn.Linear or is_four_bit(module)


def is_four_bit(module: Any) -> bool:
    return isinstance(module, nn.Linear) and quant_state_of(module.weight) is not None


class Constants(NamedTuple):
    """For each layer, what is no tensor."""

    scales: list[float]
    quant_states: list[Any]

    def layers(self, flat: Sequence[Any]) -> list[Weights]:
        pairs = zip(by_layer(flat), self.quant_states, strict=True)
        return [layer._replace(weight=readable(layer.weight, state)) for layer, state in pairs]


def weights_of(modules: Sequence[Any]) -> tuple[list[Tensor | None], Constants]:
    """The layers' tensors are flat, as autograd needs them."""
    tensors: list[Tensor | None] = []
    constants = Constants([], [])
    for module in modules:
        adapter = adapter_of(module)
        base = module.base_layer if adapter else module
        if adapter and module.disable_adapters:
            adapter = None
        tensors += [base.weight, base.bias, *((adapter.a.weight, adapter.b.weight) if adapter else (None, None))]
        constants.scales.append(adapter.scale if adapter else 0.0)
        constants.quant_states.append(quant_state_of(base.weight))
    return tensors, constants


def by_layer(flat: Sequence[Any]) -> list[Weights]:
    width = len(Weights._fields)
    return [Weights(*flat[start : start + width]) for start in range(0, len(flat), width)]


def head_forward(head: nn.Linear, products: Products, x: Tensor) -> Tensor:
    if not FixedWeights.current.get():
        return F.linear(x, head.weight, head.bias)
    rows = x.flatten(0, -2).to(compute_dtype(x))
    logits = products.output(rows, Weights(head.weight, head.bias, None, None), [], generating=True)
    return logits.view(*x.shape[:-1], len(head.weight))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, constants: Constants, products: Products, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, low = products.outputs(x, constants.layers(tensors), constants.scales)
        # The parameters themselves and no views: ZeRO-3 frees their data now and gathers it again for backward.
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:]) else x.new_empty(len(x), 0), low, *tensors)
        ctx.constants, ctx.products = constants, products
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, low, *tensors = ctx.saved_tensors
        layers, needed, scales = ctx.constants.layers(tensors), by_layer(ctx.needs_input_grad[3:]), ctx.constants.scales
        grad_x, grad_low = ctx.products.input_gradient(grads, layers, scales, ctx.needs_input_grad[0])
        return grad_x, None, None, *ctx.products.weight_gradients(grads, layers, scales, needed, x, low, grad_low)


class _FixedLayers:
    """Layers that read one input, with their adapters cast. One that adds nothing, as at step 0, is left out."""

    def __init__(self, modules: Sequence[nn.Module], dtype: torch.dtype) -> None:
        tensors, constants = weights_of(modules)
        layers = constants.layers(tensors)
        self._layers = [one if one.b is not None and one.b.any() else one._replace(a=None, b=None) for one in layers]
        self._dtype, self._ranks = dtype, ranks_of(self._layers)
        self._a = stacked_a(self._layers, constants.scales, dtype)
        self._b = [None if layer.b is None else layer.b.T.to(dtype).contiguous() for layer in self._layers]

    def __call__(self, x: Tensor, products: Products) -> list[Tensor]:
        rows = x.flatten(0, -2).to(self._dtype)
        adapters: list[list[Term]] = [[] for _ in self._layers]
        if self._a is not None:
            lows = products.sum([(rows, self._a.T)]).split(self._ranks, 1)
            adapters = [[] if b is None else [(low, b)] for low, b in zip(lows, self._b, strict=True)]
        outputs = [products.output(rows, *pair, generating=True) for pair in zip(self._layers, adapters, strict=True)]
        return outputs if x.ndim == 2 else [output.view(*x.shape[:-1], output.shape[1]) for output in outputs]


class FixedWeights:
    """For many calls without a gradient, between which no weight changes or moves.

    A generated token costs less arithmetic than finding and casting its adapters does, so that is done once.
    """

    current: ContextVar["FixedWeights | None"] = ContextVar("fixed_weights", default=None)

    def __init__(self) -> None:
        self._known: dict[tuple[nn.Module, ...], _FixedLayers | None] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = self.current.set(self)
        try:
            yield
        finally:
            self.current.reset(token)

    def layers(self, modules: Sequence[nn.Module], x: Tensor) -> _FixedLayers | None:
        if (key := tuple(modules)) not in self._known:
            self._known[key] = _FixedLayers(modules, compute_dtype(x)) if all(map(fusable, modules)) else None
        return self._known[key]


Watcher = Callable[[Tensor, Sequence[nn.Module]], None]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watch: Watcher) -> Iterator[None]:
    """It is shown each input with the layers that read it. Hooks would miss those that are fused."""
    token = watcher.set(watch)
    try:
        yield
    finally:
        watcher.reset(token)


def project(x: Tensor, modules: Sequence[nn.Module], products: Products) -> list[Tensor]:
    """The output of each of `modules` for the input `x`."""
    if watch := watcher.get():
        watch(x, modules)
    if (fixed := FixedWeights.current.get()) and (layers := fixed.layers(modules, x)):
        return layers(x, products)
    if not all(map(fusable, modules)):
        return [module(x) for module in modules]
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    tensors, constants = weights_of(modules)
    with without_autocast(x):
        outputs = _Project.apply(rows, constants, products, *tensors)  # type: ignore[no-untyped-call]
    return [output.unflatten(0, x.shape[:-1]) for output in outputs]


def layer_forward(module: Any, products: Products, x: Tensor) -> Tensor:
    """The forward pass of one layer on its own, which has LoRA or is in four bits."""
    if (fixed := FixedWeights.current.get()) and (layers := fixed.layers([module], x)):
        return layers(x, products)[0]
    if fusable(module):
        return project(x, [module], products)[0]
    if watch := watcher.get():
        watch(x, [module])
    # The base runs its own code. The adapter still stays in the base's dtype, where PEFT would copy x to fp32.
    adapter = adapter_of(module)
    assert adapter is not None
    base: Tensor = module.base_layer(x)
    if module.disable_adapters:
        return base
    low = adapter.a(adapter.dropout(x.to(compute_dtype(x)))).flatten(0, -2)
    return torch.addmm(base.flatten(0, -2), low, adapter.b.weight.T, alpha=adapter.scale).view(base.shape)
