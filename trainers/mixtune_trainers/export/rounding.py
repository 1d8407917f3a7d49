"""Whether whole weights may keep the base's 16-bit type, in which a change below 1/256 of a weight can vanish.

A model that fits in this process is run on held-out rows: untuned, tuned, and tuned and rounded. For a larger one
that would take hours on a CPU, so a sample of its tensors shows how much of their change the rounding undoes.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn

from mixtune.spec import ModelSpec
from mixtune_data.batch import Example
from mixtune_trainers.models.base import open_base
from mixtune_trainers.models.naming import aliases, group_tensors
from mixtune_trainers.models.stored import Stored
from mixtune_trainers.sizing.devices import local_devices

TOLERANCE = 0.02
_MOST_PARAMETERS = 2e9
_TOKENS = 2048
_SAMPLED_TENSORS = 24

Tensors = Mapping[str, Stored]


@dataclass(frozen=True)
class Rounding:
    lost: float
    """The share of what training changed that the narrow type gets wrong."""
    rows: int
    """The held-out rows on which that was measured; 0 if it was on the weights."""
    dtype: str

    @property
    def harms(self) -> bool:
        return not self.lost <= TOLERANCE


def measure_rounding(
    model: ModelSpec, before: Tensors, exact: Tensors, rounded: Tensors, held_out: Sequence[Sequence[Example]]
) -> Rounding | None:
    """None if nothing that trained is rounded. `held_out` is by source."""
    changed = [name for name in exact if exact[name].dtype != rounded[name].dtype]
    if not changed:
        return None
    dtype = str(rounded[changed[0]].dtype).removeprefix("torch.")
    examples = _sample(held_out)
    if examples and _fits(sum(math.prod(tensor.shape) for tensor in exact.values())):
        module = open_base(model, torch.float32, buffers=True).module.eval()
        sequences = [sequence for example in examples for sequence in example.sequences()]
        start, tuned, kept = (_likelihoods(module, tensors, sequences) for tensors in (before, exact, rounded))
        # By answer, and without sign: that bounds the change of a loss and of a preference's margin alike.
        return Rounding(_share((kept - tuned).abs().sum(), (tuned - start).abs().sum()), len(examples), dtype)
    undone, moved = torch.zeros(2, dtype=torch.float64)
    own = [name for name in changed if name in before]  # A head that was tied has no tensor of its own before.
    # An odd stride passes through all the kinds of layer.
    for name in own[:: len(own) // _SAMPLED_TENSORS | 1]:
        tuned = exact[name].read()
        change = tuned - before[name].read()
        undone += ((tuned - tuned.to(rounded[name].dtype)) * change).sum()
        moved += change.square().sum()
    return Rounding(_share(undone.abs(), moved) if own else 1.0, 0, dtype)


def _share(part: Tensor, whole: Tensor) -> float:
    return float(part / whole) if part else 0.0


def _sample(held_out: Sequence[Sequence[Example]]) -> list[Example]:
    """From each source in turn, while there is room."""
    examples, room = [], _TOKENS
    for example in itertools.chain.from_iterable(itertools.zip_longest(*held_out)):
        if example is not None and example.tokens <= room:
            examples.append(example)
            room -= example.tokens
    return examples


def _fits(parameters: int) -> bool:
    """A container shares its limit with Ray's own processes."""
    free = min(psutil.virtual_memory().available, local_devices("cpu").memory_bytes // 2)
    return parameters <= _MOST_PARAMETERS and 1.5 * 4 * parameters < free


@torch.no_grad()
def _likelihoods(module: nn.Module, tensors: Tensors, sequences: Sequence[Example]) -> Tensor:
    _fill(module, tensors)
    sums = []
    for sequence in sequences:
        ids, targets = torch.tensor(sequence.input_ids).long(), torch.tensor(sequence.loss_mask)
        output = module(ids[None])
        logits = (output if isinstance(output, Tensor) else output[0])[0, :-1][targets[1:]]
        sums.append(-nn.functional.cross_entropy(logits, ids[targets], reduction="none").double().sum())
    return torch.stack(sums)


def _fill(module: nn.Module, tensors: Tensors) -> None:
    """In fp32. A tied head follows the embeddings unless it has a tensor of its own."""
    tied, groups = aliases(module), group_tensors(module, tensors)
    own = {group.name for group in groups}
    for group in groups:
        for name, value in group.to_parameters(lambda name: tensors[name].read()).items():
            filled = value.float() if value.is_floating_point() else value
            parameter = nn.Parameter(filled, requires_grad=False)
            for alias in {name, *set(tied[name]) - own}:
                owner, _, attribute = alias.rpartition(".")
                layer = module.get_submodule(owner)
                setattr(layer, attribute, parameter if isinstance(getattr(layer, attribute), nn.Parameter) else filled)
