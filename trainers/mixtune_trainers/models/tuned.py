"""What training changed, laid over the base's stored tensors. Nothing is computed until a tensor is read."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mixtune.errors import UserError
from mixtune.runs.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from mixtune_trainers.models.naming import Group, aliases, described, group_tensors
from mixtune_trainers.models.stored import Stored, stored_tensors
from mixtune_trainers.models.structure import adapted_weights, changes_its_weight
from mixtune_trainers.step.structure import unadapted

PEFT_PREFIX = "base_model.model."
TOKEN_ROWS = ".trainable_tokens_delta"
"""Despite its name, it holds the rows themselves."""
_A, _B, _MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector.weight"


@dataclass(frozen=True)
class Tuning:
    tensors: Mapping[str, Stored]
    """Whole parameters by their names in the plain model, and adapters as `<layer>.lora_A.weight` and so on."""
    lora_scale: float
    token_ids: tuple[int, ...] = ()
    """Whose rows are in `<layer>.trainable_tokens_delta`."""

    @property
    def token_layers(self) -> list[str]:
        return [name.removesuffix(TOKEN_ROWS) for name in self.tensors if name.endswith(TOKEN_ROWS)]

    @property
    def adapted_layers(self) -> list[str]:
        """Linear layers, and routed experts."""
        layers = (name.removesuffix(_A) for name in self.tensors if name.endswith(_A))
        return [layer for layer in layers if not layer.endswith(".base_layer")]

    @property
    def whole_parameters(self) -> list[str]:
        return [name for name in self.tensors if not name.endswith((_A, _B, _MAGNITUDE, TOKEN_ROWS))]


def plain_name(name: str) -> str:
    """A name from a PEFT model, or from its saved adapter, as `Tuning` has it."""
    name = name.removeprefix(PEFT_PREFIX).replace(".token_adapter.", ".")
    name = re.sub(r"\.base_layer(?=\.(?!lora_))", "", name)  # Before an adapter, it tells experts' two apart.
    name = name.replace(f"{TOKEN_ROWS}.default", TOKEN_ROWS)
    name = re.sub(r"(\.lora_\w+)\.default\.weight$", r"\1.weight", name)
    return f"{name}.weight" if name.endswith(".lora_magnitude_vector") else name  # As PEFT itself saves DoRA.


def read_adapter(folder: Path) -> Tuning:
    config = read_json(folder / ADAPTER_CONFIG)
    unusual = [key for key in ("rank_pattern", "alpha_pattern", "lora_bias") if config.get(key)]
    unusual += [name for name in config.get("target_parameters") or () if not name.endswith(("up_proj", "down_proj"))]
    rows = config.get("trainable_token_indices") or []
    token_ids = {tuple(ids) for ids in (rows.values() if isinstance(rows, dict) else [rows])}
    if config.get("peft_type") != "LORA" or unusual or len(token_ids) > 1 or not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(
            f"{folder} is not a plain LoRA adapter in safetensors. Merge it with peft, and start from the result.",
            "model",
        )
    tensors = {plain_name(name): tensor for name, tensor in stored_tensors([folder / ADAPTER_WEIGHTS]).items()}
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    return Tuning(tensors, scale, token_ids.pop())


def check_mergeable(module: nn.Module, layers: list[str], param: str) -> None:
    tied = aliases(module)
    for name in layers:
        if changes_its_weight(layer := module.get_submodule(name)):
            raise UserError(
                f"LoRA on {name} cannot be merged: a {type(layer).__name__} does more than multiply by its weight "
                "(ternary layers round it), so the result would be another model. Train with tune.method: full.",
                param,
            )
        if len(tied.get(f"{name}.weight", ())) > 1 and not isinstance(module, PreTrainedModel):
            raise UserError(
                f"LoRA on {name} cannot be merged, because the module ties that weight to another. "
                "Name it in tune.also_train instead.",
                param,
            )


def tuned_tensors(
    module: nn.Module, base: Mapping[str, Stored], tuning: Tuning, *, exact: bool = False
) -> dict[str, Stored]:
    """The base's tensors after training, with its names and dtypes. Those that did not train are passed on as they are.

    With `exact`, those that trained are fp32. An adapter on a tied head gives the head a tensor of its own.
    """
    tied = aliases(module)
    layers = dict(module.named_modules())
    adapters = {w: own for name in tuning.adapted_layers for w, own in adapted_weights(name, layers.get(name)).items()}
    adapted = set(adapters)
    in_place = [*tuning.whole_parameters, *(f"{layer}.weight" for layer in tuning.token_layers)]
    if unknown := sorted({*adapted, *in_place} - tied.keys()):
        raise UserError(f"The trained tensor {unknown[0]} has no place in the base model.", "model")
    check_mergeable(module, tuning.adapted_layers, "model")
    _check_adapters_fit(module, tuning, adapters)
    changed = adapted | {alias for name in in_place for alias in tied[name]}
    base = _with_own_heads(module, base, adapted)

    result = {}
    latest = _LatestGroup(partial(_tuned_group, module, base, tuning, tied, adapters))
    for group in group_tensors(module, base):
        trained = not changed.isdisjoint(described(group, base))
        for name in group.stored_names:
            dtype = torch.promote_types(base[name].dtype, torch.float32) if exact and trained else base[name].dtype
            result[name] = (
                Stored(base[name].shape, dtype, partial(latest.read, group, name, dtype)) if trained else base[name]
            )
    return result | {name: tensor for name, tensor in base.items() if name not in result}


def _check_adapters_fit(module: nn.Module, tuning: Tuning, adapters: Mapping[str, str]) -> None:
    """Another program's adapter may cover only one stack of the experts, or be laid out as older PEFT did it."""
    for name, adapter in adapters.items():
        weight, a = module.get_parameter(name), tuning.tensors.get(adapter + _A)
        if a is None or a.shape[1] != weight.shape[-2 if is_transposed(module, name) else -1]:
            raise UserError(f"The adapter does not fit {name}. Merge it with peft, and start from the result.", "model")


def is_transposed(module: nn.Module, weight: str) -> bool:
    """Whether it is stored as [in, out]. Its layer may have an adapter around it."""
    layer = unadapted(module.get_submodule(weight.rpartition(".")[0]))
    return isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False) is True


def _with_own_heads(module: nn.Module, base: Mapping[str, Stored], adapted: set[str]) -> dict[str, Stored]:
    tied = aliases(module)
    separate = {alias for name in adapted for alias in tied[name] if len(tied[name]) > 1}
    present = {group.name: base[group.stored_names[0]] for group in group_tensors(module, base)} if separate else {}
    copies = {name: present[alias] for name in separate - present.keys() for alias in tied[name] if alias in present}
    return {**base, **copies}


class _LatestGroup:
    """A group's tensors are computed together and read one after the other, so each is kept until it is read."""

    def __init__(self, compute: Callable[[Group], dict[str, Tensor]]) -> None:
        self._compute = compute
        self._unread: dict[str, Tensor] = {}

    def read(self, group: Group, name: str, dtype: torch.dtype) -> Tensor:
        if name not in self._unread:
            self._unread = self._compute(group)
        return self._unread.pop(name).to(dtype)


def _tuned_group(
    module: nn.Module,
    base: Mapping[str, Stored],
    tuning: Tuning,
    tied: Mapping[str, list[str]],
    adapters: Mapping[str, str],
    group: Group,
) -> dict[str, Tensor]:
    names = list(described(group, base))
    whole = {name: tuning.tensors[alias] for name in names for alias in tied[name] if alias in tuning.tensors}
    parameters = {} if len(whole) == len(names) else group.to_parameters(lambda name: base[name].read())
    parameters |= {name: tensor.read() for name, tensor in whole.items()}
    for name in names:
        if name in adapters:
            parameters[name] = _merged(parameters[name], adapters[name], tuning, transposed=is_transposed(module, name))
        for alias in tied[name]:
            if alias.endswith(".weight") and (rows := tuning.tensors.get(alias.removesuffix(".weight") + TOKEN_ROWS)):
                parameters[name] = _with_rows(parameters[name], tuning.token_ids, rows.read())
    return group.to_stored(parameters)


def _with_rows(weight: Tensor, token_ids: tuple[int, ...], rows: Tensor) -> Tensor:
    if max(token_ids) >= len(weight):
        raise UserError(
            "The adapter has new tokens that its base has no room for. Export it with --with-base or --merge.", "model"
        )
    return weight.float().index_copy(0, torch.tensor(token_ids), rows.float())


def _merged(weight: Tensor, layer: str, tuning: Tuning, *, transposed: bool) -> Tensor:
    a, b = (tuning.tensors[layer + part].read().float() for part in (_A, _B))
    weight = (weight.mT if transposed else weight).float()  # [out, in], or [experts, out, in]
    if weight.ndim == 3:  # PEFT keeps A as [experts * rank, in] and B as [out, rank * experts].
        a, b = a.unflatten(0, (len(weight), -1)), b.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    merged = (torch.baddbmm if weight.ndim == 3 else torch.addmm)(weight, b, a, alpha=tuning.lora_scale)
    if magnitude := tuning.tensors.get(layer + _MAGNITUDE):
        merged *= (magnitude.read().float().flatten() / merged.norm(dim=1))[:, None]
    return merged.mT if transposed else merged
