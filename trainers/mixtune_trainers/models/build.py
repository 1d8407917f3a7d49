"""Building the model that trains.

Modules and adapters are made without weights. Then each parameter is read, cast, and quantised or partitioned before
the next is read, so that beyond its own share a worker holds one tensor at a time.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from mixtune.runs import base_model
from mixtune.runs.model_files import weight_files
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_data.tokenizer import token_pieces
from mixtune_trainers.models import quantize
from mixtune_trainers.models.adapters import add_adapters, starting_values
from mixtune_trainers.models.base import empty_module, open_base
from mixtune_trainers.models.new_tokens import layers_with_trained_rows
from mixtune_trainers.models.selection import Selection, matches, select
from mixtune_trainers.models.structure import adapted_weights
from mixtune_trainers.models.tuned import TOKEN_ROWS, check_mergeable, is_transposed, plain_name


class Sharding(Protocol):
    def partition(self, parameter: nn.Parameter) -> None:
        """Keep only this rank's slice of a whole parameter. Called for every one, in the same order on all ranks."""


def skeleton(model: ModelSpec, tune: TuneSpec) -> nn.Module:
    """What `build_model` returns, on the meta device. Downloads no weights, but checks those in a local folder."""
    module = open_base(model).module if _weights_at_hand(model) else empty_module(model, torch.float32, buffers=False)
    return _prepared(module, model, tune)[0]


def build_model(
    model: ModelSpec,
    tune: TuneSpec,
    *,
    dtype: torch.dtype,
    device: torch.device | str,
    seed: int,
    sharding: Sharding | None = None,
) -> nn.Module:
    """A PEFT model under LoRA, whose trainable parameters are fp32, or else the plain model in `dtype`."""
    base = open_base(model, dtype, buffers=True)
    plain = base.module
    wrapped, selection = _prepared(plain, model, tune)
    adapters = {
        w: own for name in selection.adapted for w, own in adapted_weights(name, plain.get_submodule(name)).items()
    }
    small = quantize.four_bit_weights(plain, tune) if tune.quantize == "4bit" else set()
    linear = (name for name in small if name.endswith(".weight"))
    transposed = {name for name in linear if quantize.swap_in_4bit(plain, name.removesuffix(".weight"), dtype)}

    filler = _Filler(plain, tune, dtype, torch.device(device), sharding)
    for group in base.groups:
        for name, tensor in group.to_parameters(lambda name: base.tensors[name].read()).items():
            weight = filler.put(name, tensor.T if name in transposed else tensor, four_bit=name in small)
            for alias in sorted(filler.names_of(name) & adapters.keys()):
                matrix = weight.mT if is_transposed(plain, alias) else weight
                for part, value in starting_values(adapters[alias], matrix, tune, seed).items():
                    filler.put(part, value)
            for alias in filler.names_of(name):
                filler.put_token_rows(alias.removesuffix(".weight"), weight)
    for module in plain.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return wrapped.train()


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Trainable and frozen parameters, the same whether they are empty, partitioned or packed in four bits."""
    counts = {True: 0, False: 0}
    for parameter in model.parameters():
        packed = getattr(parameter, "quant_state", None)
        counts[parameter.requires_grad] += (
            packed.shape.numel() if packed else getattr(parameter, "ds_numel", parameter.numel())
        )
    return counts[True], counts[False]


def _weights_at_hand(model: ModelSpec) -> bool:
    if model.weights is not None:
        return True
    if base_model.on_hub(model) or base_model.adapter_base(model):
        return False
    folder = base_model.model_folder(model)
    return folder.local is not None and bool(weight_files(folder))


def _prepared(plain: nn.Module, model: ModelSpec, tune: TuneSpec) -> tuple[nn.Module, Selection]:
    """Adds the adapters to `plain` in place, and marks what trains."""
    selection = select(plain, tune)
    if model.factory is not None or base_model.adapter_base(model):  # These are always exported merged.
        check_mergeable(plain, list(selection.adapted), "tune.targets")
    token_layers = layers_with_trained_rows(plain, selection) if model.new_tokens else []
    rows = dict.fromkeys(token_layers, tuple(token_pieces(model)))
    wrapped = add_adapters(plain, selection.adapted, tune, rows) if selection.adapted else plain
    for name, parameter in plain.named_parameters():
        adapter = bool(selection.adapted) and ".lora_" in name and name.endswith(".default.weight")
        parameter.requires_grad_(
            adapter or plain_name(name).endswith(TOKEN_ROWS) or plain_name(name) in selection.whole
        )
    if tune.quantize == "4bit":
        quantize.check_quantizable(plain, tune)
    return wrapped, selection


@dataclass(frozen=True)
class _Slot:
    name: str
    module: nn.Module
    attribute: str


class _Filler:
    """Puts tensors into a module, by their names in the model without adapters."""

    def __init__(
        self, module: nn.Module, tune: TuneSpec, dtype: torch.dtype, device: torch.device, sharding: Sharding | None
    ) -> None:
        self._lora, self._dtype, self._device, self._sharding = tune.method == "lora", dtype, device, sharding
        self._module = module
        self._in_fp32 = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        self._filled: set[str] = set()
        self._slots: dict[str, list[_Slot]] = {}  # Tied names share one list.
        by_tensor: dict[int, list[_Slot]] = {}
        state = module.state_dict(keep_vars=True)
        for name, tensor in state.items():
            owner, _, attribute = name.rpartition(".")
            slots = self._slots[plain_name(name)] = by_tensor.setdefault(id(tensor), [])
            slots.append(_Slot(plain_name(name), module.get_submodule(owner), attribute))

    def names_of(self, name: str) -> set[str]:
        return {slot.name for slot in self._slots[name]}

    def put(self, name: str, tensor: Tensor, *, four_bit: bool = False) -> Tensor:
        """Returns the values as the model will see them."""
        slots = self._slots[name]
        if slots[0].name in self._filled:
            return tensor
        self._filled.add(slots[0].name)
        empty = getattr(slots[0].module, slots[0].attribute)
        if four_bit:
            return self._put_4bit(slots[0], tensor)
        value = tensor.to(self._device, self._dtype_of(name, empty)).contiguous()
        filled = nn.Parameter(value, empty.requires_grad) if isinstance(empty, nn.Parameter) else value
        for slot in slots:
            setattr(slot.module, slot.attribute, filled)
        if self._sharding is not None and isinstance(filled, nn.Parameter):
            self._sharding.partition(filled)
        return value

    def _put_4bit(self, slot: _Slot, tensor: Tensor) -> Tensor:
        """ZeRO-3 divides the codes as it would any parameter. Every worker keeps their scales, a 32nd as large."""
        if tensor.ndim == 3:
            setattr(slot.module, slot.attribute, quantize.stack_parameter(tensor, self._device, self._dtype))
        else:
            tensor = quantize.fill_4bit(slot.module, tensor.to(self._device, self._dtype))
        if self._sharding is not None:
            codes = getattr(slot.module, slot.attribute)
            self._sharding.partition(codes)
            # On a CPU, DoRA sets `weight = weight.to(device)`, for which bitsandbytes would make an undivided copy.
            codes.to = lambda *_, **__: codes
        return tensor

    def put_token_rows(self, layer: str, weight: Tensor) -> None:
        """If single rows of this layer train, they start as they are."""
        for slot in self._slots.get(layer + TOKEN_ROWS, [])[:1]:
            holder = self._module.get_submodule(f"{layer}.token_adapter")
            rows = weight[holder.token_indices[slot.attribute]]  # type: ignore[index]
            holder.trainable_tokens_original[slot.attribute] = rows  # type: ignore[index,operator]
            self.put(layer + TOKEN_ROWS, rows.clone())

    def _dtype_of(self, name: str, empty: Tensor) -> torch.dtype:
        if not empty.is_floating_point():
            return empty.dtype
        sensitive = any(matches(part, name) for part in self._in_fp32)
        if not isinstance(empty, nn.Parameter):
            return torch.float32 if sensitive else empty.dtype
        # Under full tuning the engine keeps the fp32 copy of what trains; under LoRA the parameter is that copy.
        return torch.float32 if (self._lora if empty.requires_grad else sensitive) else self._dtype
