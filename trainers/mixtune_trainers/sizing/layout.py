"""The hardware that a run has, and how the run is laid out on it. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["cpu", "gpu"]
Precision = Literal["bf16", "fp16", "fp32"]
Offload = Literal["none", "optimizer", "all"]
ReferenceKind = Literal["none", "adapter", "stored", "copy"]
"""Where the log-probabilities of the model at step 0 come from, if an objective needs them: from the model with its
adapters off, from scores that are stored ahead of the run, or from a frozen copy beside it."""


@dataclass(frozen=True)
class Devices:
    """Devices of one kind. A GPU serves one worker; a CPU device is a whole node, whose memory its workers share."""

    kind: DeviceKind
    count: int
    memory_bytes: int
    """Of one device."""
    bf16: bool
    """Whether the device has bf16 instructions."""
    name: str
    host_memory_bytes: int | None = None
    """Main memory for each GPU, where it is known. It bounds what can be offloaded."""
    native_kernels: bool = False
    """Whether `step.native` is written for it."""


@dataclass(frozen=True)
class Layout:
    """The compute settings with every `auto` decided. None of them changes the result beyond rounding."""

    workers: int
    device: DeviceKind
    precision: Precision
    zero_stage: int
    offload: Offload
    """What lives in main memory: the optimizer's state, or under ZeRO-3 `all`, the weights too."""
    micro_batch_tokens: int
    """The tokens of one forward pass, over all workers that share a sequence. A longer example goes alone."""
    activation_checkpointing: bool
    compile: bool
    sequence_parallel: int
    checkpoint_copy: bool = True
    """Whether main memory has room for a copy of the state. If not, the next update waits until a save is written."""
    kept_layers: int = 0
    """Under activation checkpointing, the layers whose activations fit all the same, and are not computed twice."""
    reference: ReferenceKind = "none"

    @property
    def data_ranks(self) -> int:
        """How many groups of workers train on different examples."""
        return self.workers // self.sequence_parallel

    def describe(self) -> str:
        spared = f" but for {self.kept_layers} layer{'s' * (self.kept_layers > 1)}" * bool(self.kept_layers)
        parts = [
            f"{self.workers} {self.device.upper()} worker{'s' * (self.workers > 1)}",
            self.precision,
            f"ZeRO-{self.zero_stage}",
            {"none": "", "optimizer": "optimizer offloaded", "all": "optimizer and weights offloaded"}[self.offload],
            f"activation checkpointing{spared}" * self.activation_checkpointing,
            f"sequences split over {self.sequence_parallel}" * (self.sequence_parallel > 1),
            f"micro-batches of {self.micro_batch_tokens:,} tokens",
            "a frozen copy as the reference" * (self.reference == "copy"),
            "" if self.checkpoint_copy else "saving without a copy",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Sizing:
    layout: Layout
    memory_bytes: int
    """The estimated peak of one worker, on its device."""
    trainable_parameters: int
    frozen_parameters: int
    host_memory_bytes: int = 0
    """What a GPU worker needs of main memory besides: offloaded state, and a checkpoint while it is written."""
