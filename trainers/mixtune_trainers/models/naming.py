"""From the tensors in a model's files to its parameters, and back.

Mostly one is the other under another name. But files hold `experts.N.gate_proj` and `experts.N.up_proj` where the
model has one fused `gate_up_proj`, so the unit of reading and writing is a group of tensors.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from mixtune.errors import UserError
from mixtune_trainers.models.stored import Stored


@dataclass(frozen=True)
class _Member:
    stored_name: str
    converter_name: str
    pattern: str


@dataclass
class Group:
    """Stored tensors that together make one parameter, or a few."""

    name: str
    """Of its first parameter."""
    model: nn.Module
    converter: WeightConverter | None = None
    members: list[_Member] = field(default_factory=list)

    @property
    def stored_names(self) -> list[str]:
        return [member.stored_name for member in self.members]

    def to_parameters(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.members[0].stored_name)}
        converter = copy.deepcopy(self.converter)
        for member in self.members:
            converter.add_tensor(self.name, member.stored_name, member.pattern, read(member.stored_name))
        return self._converted(converter, self.name)

    def to_stored(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return dict.fromkeys(self.stored_names, parameters[self.name])
        converter = self.converter.reverse_transform()
        for name, tensor in parameters.items():
            first, pattern = converter.rename_source_key(name)
            converter.add_tensor(first, name, pattern, tensor)
        tensors = self._converted(converter, first)
        return {member.stored_name: tensors[member.converter_name] for member in self.members}

    def _converted(self, converter: WeightConverter, first: str) -> dict[str, Tensor]:
        tensors = converter.convert(first, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in tensors.items()}


def group_tensors(model: nn.Module, stored: Mapping[str, Stored]) -> list[Group]:
    """The groups of stored tensors that `model` has a place for."""
    state = model.state_dict()
    known = isinstance(model, PreTrainedModel)
    transforms = get_model_conversion_mapping(model) if known else []
    prefix = model.base_model_prefix if known else None
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    groups: dict[str, Group] = {}
    for stored_name in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(stored_name, renamings, converters, prefix, state)
        if name not in state:
            name, pattern = rename_source_key(stored_name, [], [], prefix, state)
        if name not in state:
            continue
        renamed = apply_renamings(stored_name, renamings)
        added_prefix = name.removesuffix(apply_converters(renamed, converters)[0])
        group = groups.setdefault(name, Group(name, model, by_pattern.get(pattern)))
        group.members.append(_Member(stored_name, added_prefix + renamed, pattern))
    return list(groups.values())


def described(group: Group, stored: Mapping[str, Stored]) -> dict[str, Tensor]:
    """The group's parameters on the meta device: names, shapes and dtypes, with nothing read."""
    try:
        return group.to_parameters(lambda name: stored[name].meta())
    except (RuntimeError, ValueError, KeyError):
        raise UserError(
            f"The stored tensors like {group.stored_names[0]} do not add up to {group.name}: one is missing or has "
            "the wrong shape. Copy or download the model again.",
            "model",
        ) from None


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """For each name in the state dict, all names of that tensor: more than one where weights are tied."""
    by_tensor: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        by_tensor.setdefault(id(tensor), []).append(name)
    return {name: by_tensor[id(tensor)] for name, tensor in state.items()}
