"""What follows a failure: another attempt, perhaps with smaller micro-batches, or the end of the run."""

from dataclasses import dataclass, replace
from typing import Self

from mixtune.errors import RunError, UserError
from mixtune.spec import JobSpec
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.messages import Failure

_SMALLEST_MICRO_BATCH = 16


@dataclass(frozen=True)
class Restarts:
    in_a_row: int = 0
    """Failures since a checkpoint was last completed."""
    micro_batch_cap: int | None = None
    frugal: bool = False
    """Memory ran out, so activation checkpointing spares no layer."""

    def after(self, failure: Failure, spec: JobSpec, layout: Layout, *, progressed: bool) -> Self:
        """Raises if the run must end."""
        if failure.kind == "user":
            raise UserError(failure.message)
        if failure.kind == "fatal":
            raise RunError(failure.message)
        if failure.kind == "memory" and layout.kept_layers:
            return replace(self, frugal=True)
        if failure.kind == "memory":
            return replace(self, micro_batch_cap=_smaller_micro_batch(failure, spec, layout), frugal=True)
        in_a_row = 1 if progressed else self.in_a_row + 1
        if in_a_row > spec.compute.max_restarts:
            raise RunError(
                f"{failure.message.removesuffix('.')}. Giving up after {in_a_row - 1} restarts without progress "
                "(compute.max_restarts); resume the run to go on from its last checkpoint."
            )
        return replace(self, in_a_row=in_a_row)

    def capped(self, layout: Layout) -> Layout:
        tokens = min(layout.micro_batch_tokens, self.micro_batch_cap or 2**62)
        return replace(layout, micro_batch_tokens=tokens, kept_layers=0 if self.frugal else layout.kept_layers)


def _smaller_micro_batch(failure: Failure, spec: JobSpec, layout: Layout) -> int:
    """Halving ends by itself, so it does not count against `compute.max_restarts`."""
    if failure.micro_batch_tokens is None:
        # Nothing is known of the step. Below the longest example, a smaller micro-batch would not lower the peak.
        longest = spec.train.max_length or _SMALLEST_MICRO_BATCH
        smaller = max(longest, layout.micro_batch_tokens // 2) if layout.micro_batch_tokens > longest else 0
    else:
        smaller = min(failure.micro_batch_tokens, layout.micro_batch_tokens) // 2
    if smaller:
        return smaller
    remedies = {
        "compute.activation_checkpointing: true": not layout.activation_checkpointing,
        "compute.zero_stage: 3 with more compute.workers": layout.zero_stage < 3,
        "more compute.workers": layout.zero_stage == 3,
        "compute.offload: true": layout.device == "gpu" and layout.offload == "none",
        "compute.sequence_parallel": layout.workers > layout.sequence_parallel,
        "a lower train.max_length": True,
        "tune.method: lora": spec.tune.method == "full",
    }
    helpful = "; ".join(remedy for remedy, applies in remedies.items() if applies)
    raise RunError(f"{failure.message} Even one example at a time does not fit. What would help: {helpful}.")
