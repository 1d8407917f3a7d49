"""LoRA and DoRA through PEFT, with starting values that depend on the seed and the layer's name alone."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mixtune.errors import UserError
from mixtune.spec import TuneSpec
from mixtune_trainers.imports import peft_without_bitsandbytes
from mixtune_trainers.models.structure import adapted_weights, changes_its_weight, stacked_experts

TokenRows = Mapping[str, Sequence[int]]
"""By layer, the tokens whose rows train."""


def lora_settings(model: nn.Module, layers: Sequence[str], tune: TuneSpec, rows: TokenRows) -> dict[str, Any]:
    """The arguments of `peft.LoraConfig`, which are also the keys of `adapter_config.json`."""
    experts = stacked_experts(model)
    stacks = [stack for name in layers if name in experts for stack in adapted_weights(name, experts[name])]
    layers = [name for name in layers if name not in experts]
    rarely = {"trainable_token_indices": {layer: list(ids) for layer, ids in rows.items()}, "target_parameters": stacks}
    return {
        "task_type": "CAUSAL_LM" if isinstance(model, PreTrainedModel) else None,
        "r": tune.rank,
        "lora_alpha": int(tune.alpha) if tune.alpha == int(tune.alpha) else tune.alpha,
        "lora_dropout": tune.dropout,
        "use_dora": tune.dora,
        "target_modules": _shortest_names(model, layers),
        "fan_in_fan_out": bool(layers) and all(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    } | {key: value for key, value in rarely.items() if value}


def _shortest_names(model: nn.Module, layers: Sequence[str]) -> list[str]:
    """`q_proj` for all of that name, where it can mean nothing else: PEFT also matches it to fused experts."""
    short = {name.rpartition(".")[2] for name in layers}
    names = [*(name for name, _ in model.named_modules()), *(name for name, _ in model.named_parameters())]
    return sorted(short) if {name for name in names if name.rpartition(".")[2] in short} == set(layers) else [*layers]


def add_adapters(model: nn.Module, layers: Sequence[str], tune: TuneSpec, rows: TokenRows) -> nn.Module:
    """Wraps a model that has no weights yet; the adapters have none either."""
    from peft import LoraConfig, get_peft_model

    if tune.dora and (odd := [name for name in layers if changes_its_weight(model.get_submodule(name))]):
        raise UserError(f"DoRA rescales a layer's weight, which {odd[0]} does not use as it is.", "tune.dora")
    config = LoraConfig(**lora_settings(model, layers, tune, rows))
    # PEFT takes any `config` attribute for a transformers config.
    hidden = (
        {}
        if isinstance(model, PreTrainedModel) or "config" not in vars(model)
        else {"config": vars(model).pop("config")}
    )
    with (
        torch.device("meta"),
        peft_without_bitsandbytes(),
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        wrapped: nn.Module = get_peft_model(model, config)
    vars(model).update(hidden)
    return wrapped


def starting_values(layer: str, weight: Tensor, tune: TuneSpec, seed: int) -> dict[str, Tensor]:
    """An adapter that changes nothing yet, for a `weight` of [out, in] or [experts, out, in].

    `A` has PEFT's distribution.
    """
    outputs, inputs = weight.shape[-2:]
    ranks = tune.rank * weight.shape[:-2].numel()
    digest = hashlib.sha256(f"{seed} {layer}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    bound = inputs**-0.5
    values = {
        f"{layer}.lora_A.weight": torch.empty(ranks, inputs).uniform_(-bound, bound, generator=generator),
        f"{layer}.lora_B.weight": torch.zeros(outputs, ranks),
    }
    if tune.dora:
        values[f"{layer}.lora_magnitude_vector.weight"] = weight.float().norm(dim=1)
    return values
