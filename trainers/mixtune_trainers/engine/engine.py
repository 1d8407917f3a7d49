"""One worker's model and optimizer. Every method but `snapshot` and `peak_memory_bytes` is a collective."""

import hashlib
import resource
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from pydantic import BaseModel
from torch import Tensor, nn

from mixtune.runs.checkpoints import Manifest
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, TrainSpec
from mixtune_data.batch import Example
from mixtune_trainers.checkpoints.shards import Shard
from mixtune_trainers.engine import zero
from mixtune_trainers.engine.config import deepspeed_config
from mixtune_trainers.engine.heap import return_large_blocks
from mixtune_trainers.engine.loss_scale import LossScale
from mixtune_trainers.engine.replicated import ReplicatedAdamW
from mixtune_trainers.engine.routed import always_reach_experts
from mixtune_trainers.engine.state import OptimizerState
from mixtune_trainers.models.build import build_model, count_parameters
from mixtune_trainers.sequence.ulysses import Ulysses
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.micro_batch import MicroBatch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

MicroBatches = Sequence[Sequence[Example]]
"""As many on every worker; an empty one is a filler. Workers that share sequences pass the same examples."""


@dataclass(frozen=True)
class StepResult:
    example_losses: list[float]
    """Summed over each example's targets, before the update, for this worker's examples in order."""
    grad_norm: float
    """Before clipping; infinite for a skipped step."""
    skipped: Literal["non_finite"] | None
    """The same on every worker. A skipped step leaves weights, optimizer and loss scale as they were."""


class _Scalars(BaseModel):
    """The engine's part of a manifest. There is no random state: each micro-batch is seeded afresh."""

    updates: int
    loss_scale: LossScale


class Engine:
    def __init__(self, spec: JobSpec, layout: Layout) -> None:
        """Needs an initialised torch.distributed group, and on a GPU the worker's device made current."""
        self._seed = spec.seed
        self._layout = layout
        self._device = zero.join_deepspeed(layout.device)
        if layout.device == "cpu" and (layout.zero_stage >= 2 or layout.activation_checkpointing):
            return_large_blocks()
        self._sequence = Ulysses(layout.sequence_parallel) if layout.sequence_parallel > 1 else None
        self.data_rank = dist.get_rank() // layout.sequence_parallel
        self.data_ranks = layout.data_ranks

        dtype, sharded = _DTYPES[layout.precision], layout.zero_stage == 3
        config = deepspeed_config(layout, spec)
        sharding = zero.Partitioner(config) if sharded else None
        model = build_model(spec.model, spec.tune, dtype=dtype, device=self._device, seed=spec.seed, sharding=sharding)
        self.trainable_parameters, self.frozen_parameters = count_parameters(model)
        step = build_step(
            model,
            dtype=dtype,
            activation_checkpointing=layout.activation_checkpointing,
            kept_layers=layout.kept_layers,
            compile=layout.compile,
            sharded=sharded,
            sequence=self._sequence,
        )
        self.model, self.step, self.notices = model, step, list(step.notices)

        self._adam = _adamw(model, spec.train, layout.zero_stage)
        self._deepspeed = zero.initialize(step, self._adam, config, step.leaves if sharded else [])
        if layout.zero_stage > 0 and layout.workers > 1:
            always_reach_experts(model)  # Only now, so that its hooks run after those that gather the weights.
        self._deepspeed.train()
        self._state = OptimizerState(model, self._deepspeed.optimizer, self._adam)
        self._loss_scale = LossScale()
        self._state_in_use: threading.Event | None = None

    def train_step(
        self, step: int, micro_batches: MicroBatches, global_loss_tokens: int, learning_rate: float
    ) -> StepResult:
        """Update the weights by the gradient of the mean loss over all workers' `global_loss_tokens` targets.

        In fp16, a step whose gradient overflows is computed again at a lower loss scale, so its batch is not lost.
        """
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        packs = self._passes(micro_batches)
        scaled = self._layout.precision == "fp16"
        for scale in self._loss_scale.attempts() if scaled else [LossScale(1.0)]:
            losses = self._accumulate_gradients(step, packs, global_loss_tokens, scale.value)
            if self._state_in_use:
                self._state_in_use.wait()  # A checkpoint is being written from the tensors that the update changes.
            self._deepspeed.step()
            if not self._deepspeed.optimizer.overflow:
                if scaled:
                    self._loss_scale = scale.after_good_step()
                return StepResult(self._whole_examples(losses), float(self._deepspeed.get_global_grad_norm()), None)
        return StepResult(self._whole_examples(losses), float("inf"), "non_finite")

    @torch.no_grad()
    def evaluate(self, micro_batches: MicroBatches) -> list[float]:
        """The loss of each of this worker's examples, summed over its targets, without dropout."""
        self._deepspeed.eval()
        try:
            return self._whole_examples([self._deepspeed(pack).example_losses for pack in self._passes(micro_batches)])
        finally:
            self._deepspeed.train()

    def snapshot(self) -> Shard:
        """This worker's part of a checkpoint, which must go to `write_shard`. Training may go on meanwhile."""
        scalars = _Scalars(updates=self._state.updates, loss_scale=self._loss_scale)
        pieces = self._state.own_pieces(copy=self._layout.checkpoint_copy)
        shard = Shard(dist.get_rank(), pieces, scalars.model_dump(mode="json"))
        self._state_in_use = None if self._layout.checkpoint_copy else shard.written
        return shard

    def restore(self, location: Location, manifest: Manifest) -> None:
        """Continue from a checkpoint that was written under any layout."""
        scalars = _Scalars.model_validate(manifest.engine)
        self._state.load(location, manifest, scalars.updates)
        self._loss_scale = scalars.loss_scale

    def peak_memory_bytes(self) -> int:
        """The most that this worker has held: of its GPU, or else of main memory."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _passes(self, micro_batches: MicroBatches) -> list[MicroBatch]:
        """Equally many on every worker, since from ZeRO-2 on each backward pass is a collective."""
        if self._layout.zero_stage == 3:  # Each call of the model is one too, and some models take one example a call.
            return [one for examples in micro_batches for one in self.step.passes(examples, self._device)]
        return [MicroBatch.pack(examples, self._device) for examples in micro_batches]

    def _accumulate_gradients(
        self, step: int, packs: Sequence[MicroBatch], global_loss_tokens: int, loss_scale: float
    ) -> list[Tensor]:
        # DeepSpeed averages gradients over the workers, and the mean over the step's targets needs their sum.
        factor = self._layout.workers / max(global_loss_tokens, 1)
        factor *= zero.set_loss_scale(self._deepspeed.optimizer, loss_scale)
        losses = []
        for index, pack in enumerate(packs):
            _seed_dropout(self._device, self._seed, step, dist.get_rank(), index)
            self._deepspeed.set_gradient_accumulation_boundary(index == len(packs) - 1)
            output = self._deepspeed(pack)
            # Zero times a loss that is not finite is NaN. It spoils the gradient, and so every worker skips the step.
            self._deepspeed.backward(output.loss * (factor + 0 * output.loss.detach()), scale_wrt_gas=False)
            losses.append(output.example_losses)
        return losses

    def _whole_examples(self, losses: list[Tensor]) -> list[float]:
        """Adds up the parts of examples that several workers share."""
        if not losses:
            return []
        joined = torch.cat(losses)
        if self._sequence and len(joined):
            dist.all_reduce(joined, group=self._sequence.group)
        return joined.tolist()


def _adamw(model: nn.Module, train: TrainSpec, zero_stage: int) -> torch.optim.AdamW:
    """Matrices decay; biases and the weights of norms do not."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": parameters, "weight_decay": train.weight_decay if matrices else 0.0}
        for matrices in (True, False)
        if (parameters := [p for p in trainable if (len(zero.whole_shape(p)) > 1) == matrices])
    ]
    settings: dict[str, Any] = {"betas": train.betas, "eps": train.eps, "fused": True}
    if zero_stage == 0:
        return ReplicatedAdamW(groups, max_grad_norm=train.max_grad_norm, **settings)
    return torch.optim.AdamW(groups, **settings)


def _seed_dropout(device: torch.device, *numbers: int) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
