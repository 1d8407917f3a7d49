"""Choose a run's layout from the model's config and the devices, without loading weights."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.sequence.obstacles import split_obstacle
from mixtune_trainers.sizing.activations import Activations
from mixtune_trainers.sizing.count import count_activations
from mixtune_trainers.sizing.layout import Devices, ReferenceKind, Sizing
from mixtune_trainers.sizing.search import Workload, fastest_fit, fits_easily, longest_fit
from mixtune_trainers.sizing.sizes import measure, text_config

SURELY_SHORT = 2048
"""Up to so many tokens an example, the data is prepared without a look at the devices."""
_SMALL_MODEL = 10**9
_GUESS_TOO_LOW_BY = 4
_IN_4BIT = {"quantize", "quantize_experts"}  # These change no activation.
_counts: dict[tuple[object, ...], Activations | None] = {}


def choose_layout(
    spec: JobSpec,
    devices: Devices,
    workers: int,
    *,
    longest: int | None = None,
    model: nn.Module | None = None,
    reference: ReferenceKind = "none",
    begin_alike: bool = False,
) -> Sizing:
    """Decide every `auto` setting. Raises `UserError`, with what would fit, for a job that cannot run.

    `spec` has its data defaults filled in. `longest` is the longest example's tokens, where all have been counted.
    `model` is its skeleton, if one is at hand.
    """
    assert spec.train.max_length is not None
    model = skeleton(spec.model, spec.tune) if model is None else model
    obstacle_to = partial(split_obstacle, model, text_config(model))
    job = _workload(spec, devices, workers, longest or spec.train.max_length, model)
    job = replace(job, reference=reference, begin_alike=begin_alike)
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
    sizes = measure(model, spec.tune, devices.kind)
    job = Workload(sizes, spec.compute, devices, workers, longest, batch_tokens, can_split)
    # A count takes seconds, which a small job with memory to spare should not wait for.
    if sizes.own_module or (sizes.trainable + sizes.frozen < _SMALL_MODEL and fits_easily(job, _GUESS_TOO_LOW_BY)):
        return job
    return replace(job, model=replace(sizes, activations=_counted(spec, devices, model) or sizes.activations))


def _counted(spec: JobSpec, devices: Devices, model: nn.Module) -> Activations | None:
    """None for a model whose code depends on its tensors' values."""
    flash = devices.kind == "gpu" and devices.bf16 and spec.compute.precision != "fp32"  # Both came with Ampere.
    key = (text_config(model).to_json_string(), spec.tune.model_dump_json(exclude=_IN_4BIT), devices.kind, flash)
    if key not in _counts:
        _counts[key] = None
        with suppress(Exception):  # Any model's code runs here, and the guess is behind it.
            _counts[key] = count_activations(model, devices.kind, flash=flash)
    return _counts[key]


def _without_split(job: Workload) -> str:
    length = longest_fit(job.with_settings(sequence_parallel=1))
    if length == job.longest:
        return f"Remove the setting: examples of {length:,} tokens fit without it."
    if length:
        return f"Without the setting, examples of up to {length:,} tokens fit: set train.max_length to that or less."
    return "Without the setting the model does not fit either: use more workers, or devices with more memory."
