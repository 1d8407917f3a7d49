"""What follows a failure: another attempt, perhaps in a layout that needs less memory, or the end of the run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, get_args

from mixtune.errors import RunError, UserError
from mixtune.spec import JobSpec
from mixtune_trainers.sizing.layout import Layout, Offload
from mixtune_trainers.training.messages import Failure

_SMALLEST_MICRO_BATCH = 16


@dataclass(frozen=True)
class Restarts:
    in_a_row: int = 0
    """Failures since a checkpoint was last completed."""
    frugal: Layout | None = None
    """Once memory has run out: no later layout may need more than this one."""

    def after(self, failure: Failure, spec: JobSpec, layout: Layout, *, progressed: bool) -> Self:
        """Raises if the run must end."""
        if failure.kind == "user":
            raise UserError(failure.message)
        if failure.kind == "fatal":
            raise RunError(failure.message)
        if failure.kind == "memory":  # The remedies end by themselves, so they do not count as restarts.
            if frugal := next(_remedies(failure, spec, layout), None):
                return replace(self, frugal=frugal)
            raise RunError(f"{failure.message} Even one example at a time does not fit. {_advice(spec, layout)}")
        in_a_row = 1 if progressed else self.in_a_row + 1
        if in_a_row > spec.compute.max_restarts:
            raise RunError(
                f"{failure.message.removesuffix('.')}. Giving up after {in_a_row - 1} restarts without progress "
                "(compute.max_restarts); resume the run to go on from its last checkpoint."
            )
        return replace(self, in_a_row=in_a_row)

    def capped(self, layout: Layout) -> Layout:
        if (frugal := self.frugal) is None:
            return layout
        return replace(
            layout,
            micro_batch_tokens=min(layout.micro_batch_tokens, frugal.micro_batch_tokens),
            activation_checkpointing=layout.activation_checkpointing or frugal.activation_checkpointing,
            kept_layers=0,
            zero_stage=max(layout.zero_stage, frugal.zero_stage),
            offload=max(layout.offload, frugal.offload, key=get_args(Offload).index),
            checkpoint_copy=layout.checkpoint_copy and frugal.checkpoint_copy,
        )


def _remedies(failure: Failure, spec: JobSpec, layout: Layout) -> Iterator[Layout]:
    """Layouts that train the same batches in less memory, the cheapest first. What the spec turns off stays off."""
    compute, is_lora = spec.compute, spec.tune.method == "lora"
    if layout.kept_layers:
        yield replace(layout, kept_layers=0)
    if smaller := _smaller_micro_batch(failure, spec, layout):
        yield replace(layout, micro_batch_tokens=smaller)
    if not layout.activation_checkpointing and compute.activation_checkpointing == "auto":
        yield replace(layout, activation_checkpointing=True)
    # Nothing is known of the step when it was main memory that ran out, and Ray ended the worker.
    if layout.checkpoint_copy and (layout.device == "cpu" or failure.micro_batch_tokens is None):
        yield replace(layout, checkpoint_copy=False)
    any_stage = compute.zero_stage == "auto"
    if any_stage and layout.workers > 1 and layout.zero_stage < 3:
        yield replace(layout, zero_stage=3 if is_lora or layout.zero_stage == 2 else 2)
    if layout.device == "cpu" or compute.offload is False:
        return
    if layout.offload == "none" and (any_stage or layout.zero_stage):
        yield replace(layout, offload="optimizer", zero_stage=layout.zero_stage or 2)
    if layout.offload == "optimizer" and (any_stage or layout.zero_stage == 3):
        yield replace(layout, offload="all", zero_stage=3)


def _smaller_micro_batch(failure: Failure, spec: JobSpec, layout: Layout) -> int:
    """0 if a smaller one would not lower the peak."""
    if failure.micro_batch_tokens is not None:
        return min(failure.micro_batch_tokens, layout.micro_batch_tokens) // 2
    longest = spec.train.max_length or _SMALLEST_MICRO_BATCH
    return max(longest, layout.micro_batch_tokens // 2) if layout.micro_batch_tokens > longest else 0


def _advice(spec: JobSpec, layout: Layout) -> str:
    remedies = {
        "compute.activation_checkpointing: true": not layout.activation_checkpointing,
        "compute.zero_stage: 3 with more compute.workers": layout.zero_stage < 3,
        "more compute.workers": layout.zero_stage == 3,
        "compute.offload: true": layout.device == "gpu" and layout.offload == "none",
        "compute.sequence_parallel": layout.workers > layout.sequence_parallel,
        "a lower train.max_length": True,
        "tune.method: lora": spec.tune.method == "full",
        "tune.quantize: 4bit": spec.tune.method == "lora" and spec.tune.quantize != "4bit",
    }
    return f"What would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}."
