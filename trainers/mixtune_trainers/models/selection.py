"""Which parameters train and which layers get adapters: `tune.freeze`, `.targets` and `.also_train`, resolved."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from mixtune.errors import UserError
from mixtune.spec import TuneSpec
from mixtune_trainers.models import structure
from mixtune_trainers.models.naming import aliases


@dataclass(frozen=True)
class Selection:
    whole: frozenset[str]
    """Parameters that train in full, under all their names."""
    adapted: tuple[str, ...]
    """Layers that get an adapter."""


def select(model: nn.Module, tune: TuneSpec) -> Selection:
    groups, tied = structure.find_groups(model), aliases(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    towers = structure.tower_parameters(model)
    text = [name for name, parameter in parameters.items() if name not in towers and parameter.is_floating_point()]

    def with_aliases(names: set[str]) -> set[str]:
        return {alias for name in names for alias in tied[name]}

    frozen = with_aliases(_matches(tune.freeze, list(parameters), groups, "tune.freeze", "parameter"))
    if tune.method == "full":
        # A user's own module may hold a constant table as a parameter without a gradient.
        whole = {name for name in text if parameters[name].requires_grad} - frozen
        adapted = []
    else:
        whole = with_aliases(_matches(tune.also_train, text, groups, "tune.also_train", "parameter")) - frozen
        wanted = _targets(model, tune, groups, towers)
        adapted = [name.removesuffix(".weight") for name in text if name in wanted - frozen - whole]
        adapted += _adapted_experts(model, tune, frozen | towers, whole)
    if not whole and not adapted:
        raise UserError("tune.freeze leaves nothing to train. Freeze less.", "tune.freeze")
    if tune.method == "lora" and not adapted:
        raise UserError("No layer is left for LoRA. To train only whole layers, use tune.method: full.", "tune.targets")
    return Selection(frozenset(whole), tuple(adapted))


def _targets(model: nn.Module, tune: TuneSpec, groups: Mapping[str, set[str]], towers: set[str]) -> set[str]:
    head = structure.find_head(model)
    layers = {f"{name}.weight": layer for name, layer in structure.linear_layers(model).items()}
    weights = [name for name in layers if name not in towers]
    usual = {name for name in weights if layers[name] is not head and name not in groups["router"]}
    if tune.targets is None:
        return usual
    linear = [entry for entry in tune.targets if entry != "experts" or not structure.stacked_experts(model)]
    return _matches(linear, weights, {**groups, "all-linear": usual}, "tune.targets", "linear layer")


def _adapted_experts(model: nn.Module, tune: TuneSpec, frozen: set[str], whole: set[str]) -> list[str]:
    stacked = structure.stacked_experts(model) if "experts" in (tune.targets or ()) else {}
    adapted = [name for name, layer in stacked.items() if frozen.isdisjoint(structure.adapted_weights(name, layer))]
    if adapted and (tune.dora or tune.dropout):
        key = "tune.dora" if tune.dora else "tune.dropout"
        raise UserError(
            f"Adapters on routed experts do not work with {key}. Remove it, or experts from tune.targets.", key
        )
    if both := sorted(name for name in whole if name.rpartition(".")[0] in adapted):
        raise UserError(
            f"tune.also_train names {both[0]}, and tune.targets gives the same experts an adapter. Keep one of them.",
            "tune.also_train",
        )
    return adapted


def _matches(entries: list[str], names: list[str], groups: Mapping[str, set[str]], param: str, kind: str) -> set[str]:
    found = set()
    for entry in entries:
        matched = groups[entry].intersection(names) if entry in groups else {n for n in names if matches(entry, n)}
        if not matched:
            raise UserError(f"{param}: {entry!r} matches no {kind}. {_advice(entry, names, groups, kind)}", param)
        found |= matched
    return found


def matches(glob: str, name: str) -> bool:
    """A glob matches a name or whole parts of it: `gate` is in `mlp.gate.weight`, not `mlp.gate_proj.weight`."""
    return fnmatchcase(f".{name}.", f"*.{glob.strip('.')}.*")


def _advice(entry: str, names: Collection[str], groups: Mapping[str, set[str]], kind: str) -> str:
    if kind == "linear layer" and groups.get(entry):
        return f"This model's {entry} cannot take an adapter; tune.also_train trains them in full."
    if entry in groups:
        return f"This model has no {entry.replace('_', ' ')}."
    parts = {part for name in names for part in name.split(".") if not part.isdigit()} | set(structure.GROUPS)
    close = difflib.get_close_matches(entry.strip("*."), sorted(parts - {entry}), n=1, cutoff=0.75)
    shapes = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight") for name in names))
    return (
        (f"Did you mean {close[0]!r}? " if close else "")
        + f"The model has {', '.join(shapes[:16])}"
        + (" and more." if len(shapes) > 16 else ".")
    )
