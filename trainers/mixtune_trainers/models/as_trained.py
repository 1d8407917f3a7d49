"""The base as a run saw it, which under QLoRA is not quite what its files hold."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mixtune.spec import JobSpec
from mixtune_trainers.models import quantize
from mixtune_trainers.models.base import Base
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.models.naming import Group, described
from mixtune_trainers.models.stored import Stored
from mixtune_trainers.models.tuned import Tuning, tuned_tensors

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def as_seen_in_4bit(base: Base, spec: JobSpec) -> Mapping[str, Stored]:
    """The adapter has learned to make up for the quantised weights, so those are what it belongs on."""

    def read(group: Group, name: str) -> Tensor:
        weight = group.to_parameters(lambda stored: base.tensors[stored].read())[name]
        weight = weight.to(_PRECISIONS.get(spec.compute.precision, torch.float32))
        transposed = isinstance(base.module.get_submodule(name.rpartition(".")[0]), Conv1D)
        return quantize.through_4bit(weight.T).T if transposed else quantize.through_4bit(weight)

    small = quantize.four_bit_weights(skeleton(spec.model, spec.tune), spec.tune)
    weights = {
        name: Stored(tuple(tensor.shape), tensor.dtype, partial(read, group, name))
        for group in base.groups
        for name, tensor in described(group, base.tensors).items()
        if name in small
    }
    return tuned_tensors(base.module, base.tensors, Tuning(weights, lora_scale=0))
