"""Choose a run's layout from the model's config and the devices, without loading weights."""

from dataclasses import replace
from functools import partial

from torch import nn

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.sequence.obstacles import split_obstacle
from mixtune_trainers.sizing.layout import Devices, ReferenceKind, Sizing
from mixtune_trainers.sizing.search import Workload, fastest_fit, longest_fit
from mixtune_trainers.sizing.sizes import measure, text_config


def choose_layout(
    spec: JobSpec,
    devices: Devices,
    workers: int,
    *,
    longest: int | None = None,
    model: nn.Module | None = None,
    reference: ReferenceKind = "none",
) -> Sizing:
    """Decide every `auto` setting. Raises `UserError`, with what would fit, for a job that cannot run.

    `spec` has its data defaults filled in. `longest` is the longest example's tokens, where all have been counted.
    `model` is its skeleton, if one is at hand.
    """
    assert spec.train.max_length is not None
    model = skeleton(spec.model, spec.tune) if model is None else model
    obstacle_to = partial(split_obstacle, model, text_config(model))
    job = replace(_workload(spec, devices, workers, longest or spec.train.max_length, model), reference=reference)
    degree = spec.compute.sequence_parallel
    if workers % degree:
        raise UserError(
            f"compute.sequence_parallel is {degree}, which does not divide {workers} workers. Change one of them.",
            param="compute.sequence_parallel",
        )
    if degree > 1 and (obstacle := obstacle_to(degree)):
        raise UserError(
            f"compute.sequence_parallel: {degree} does not work for this model: {obstacle}. {_without_split(job)}",
            param="compute.sequence_parallel",
        )
    return fastest_fit(job)


def longest_example(spec: JobSpec, devices: Devices, workers: int, tokens: int, model: nn.Module | None = None) -> int:
    """The most tokens of one example, up to `tokens`, that fit these devices; 0 if none do."""
    model = skeleton(spec.model, spec.tune) if model is None else model
    return longest_fit(_workload(spec, devices, workers, tokens, model))


def _workload(spec: JobSpec, devices: Devices, workers: int, longest: int, model: nn.Module) -> Workload:
    def can_split(degree: int) -> bool:
        return not split_obstacle(model, text_config(model), degree)

    batch_tokens = spec.train.batch_tokens or (spec.train.batch_examples or 1) * longest
    return Workload(measure(model, spec.tune), spec.compute, devices, workers, longest, batch_tokens, can_split)


def _without_split(job: Workload) -> str:
    length = longest_fit(job.with_settings(sequence_parallel=1))
    if length == job.longest:
        return f"Remove the setting: examples of {length:,} tokens fit without it."
    if length:
        return f"Without the setting, examples of up to {length:,} tokens fit: set train.max_length to that or less."
    return "Without the setting the model does not fit either: use more workers, or devices with more memory."
