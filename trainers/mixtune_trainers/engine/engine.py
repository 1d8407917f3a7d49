"""One worker's model and optimizer. Every method but `snapshot` and `peak_memory_bytes` is a collective."""

import hashlib
import resource
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from pydantic import BaseModel
from torch import Tensor, nn

from mixtune.runs.checkpoints import Manifest
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec
from mixtune_data.batch import Example
from mixtune_trainers.checkpoints.shards import Shard
from mixtune_trainers.engine import zero
from mixtune_trainers.engine.config import deepspeed_config
from mixtune_trainers.engine.loss_scale import LossScale
from mixtune_trainers.engine.replicated import ReplicatedAdamW
from mixtune_trainers.engine.routed import always_reach_experts
from mixtune_trainers.engine.state import OptimizerState
from mixtune_trainers.models.build import build_model
from mixtune_trainers.sequence.ulysses import Ulysses
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.directions import DirectionFinder
from mixtune_trainers.step.generation import Draw, Request, draw
from mixtune_trainers.step.linear import adapter_of, watched_by
from mixtune_trainers.step.process import return_large_blocks
from mixtune_trainers.step.step import MicroBatch, Step, StepOutput

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

MicroBatches = Sequence[Sequence[Example]]
"""As many on every worker; an empty one is a filler. Workers that share sequences pass the same examples."""


class Loss(Protocol):
    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        """These examples' part of the step's loss, which is the sum over all workers' micro-batches."""

    def is_summed(self, examples: Sequence[Example]) -> bool:
        """See `MicroBatch.summed`."""


@dataclass(frozen=True)
class StepResult:
    log_probs: list[Tensor]
    """Of the targets of each of this worker's examples, before the update, on the CPU."""
    grad_norm: float
    """Before clipping; infinite for a skipped step."""
    skipped: bool
    """The same on every worker. A skipped step leaves weights, optimizer and loss scale as they were."""


class _Scalars(BaseModel):
    """The engine's part of a manifest. There is no random state: each micro-batch is seeded afresh."""

    updates: int
    loss_scale: LossScale


class Engine:
    def __init__(self, spec: JobSpec, layout: Layout) -> None:
        """Needs an initialised torch.distributed group, and on a GPU the worker's device made current."""
        self._spec = spec
        self._layout = layout
        self._device = zero.join_deepspeed(layout.device)
        if layout.device == "cpu" and (layout.zero_stage >= 2 or layout.activation_checkpointing):
            return_large_blocks()
        self._sequence = Ulysses(layout.sequence_parallel) if layout.sequence_parallel > 1 else None
        self.data_rank = dist.get_rank() // layout.sequence_parallel
        self.data_ranks = layout.data_ranks

        config, sharded = deepspeed_config(layout, spec), layout.zero_stage == 3
        self.step = step = self._build_step(config, trains=True)
        self._adam = _adamw(step.model, spec, layout.zero_stage)
        self._deepspeed = zero.initialize(step, self._adam, config, step.leaves if sharded else [])
        if layout.zero_stage > 0 and layout.workers > 1:
            always_reach_experts(step.model)  # Only now, so that its hooks run after those that gather the weights.
        self._deepspeed.train()
        self._state = OptimizerState(step.model, self._deepspeed.optimizer, self._adam)
        self._loss_scale = LossScale()
        self._state_in_use: threading.Event | None = None

        self._frozen_copy: nn.Module | None = None
        if layout.reference == "copy":
            copy = self._build_step(config, trains=False)
            self._frozen_copy = zero.initialize(copy, None, config, copy.leaves) if sharded else copy
            copy.eval()

    def train_step(self, step: int, micro_batches: MicroBatches, loss: Loss, learning_rate: float) -> StepResult:
        """In fp16, a step whose gradient overflows is computed again at a lower loss scale, so no batch is lost."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        passes = [
            one for examples in micro_batches for one in self.step.passes(examples, summed=loss.is_summed(examples))
        ]
        scaled = self._layout.precision == "fp16"
        for scale in self._loss_scale.attempts() if scaled else [LossScale(1.0)]:
            log_probs = self._accumulate_gradients(step, passes, loss, scale.value)
            if self._state_in_use:
                self._state_in_use.wait()  # A checkpoint is being written from the tensors that the update changes.
            self._deepspeed.step()
            if not self._deepspeed.optimizer.overflow:
                if scaled:
                    self._loss_scale = scale.after_good_step()
                return StepResult(_by_example(log_probs, passes), float(self._deepspeed.get_global_grad_norm()), False)
        return StepResult(_by_example(log_probs, passes), float("inf"), True)

    @torch.no_grad()
    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        """Of the targets of one micro-batch's examples, without dropout. The `reference` is the model at step 0."""
        if not examples and self._layout.zero_stage < 3:
            return []
        passes = self.step.passes(examples)
        with self._inference(reference) as model:
            return _by_example([model(one).log_probs for one in passes], passes)

    def generate(
        self, requests: Sequence[Request], stops: Collection[int], vocabulary: int, *, reference: bool = False
    ) -> list[list[Draw]]:
        """Answers to this worker's own requests, of which it may have any number."""
        answers: list[list[Draw]] = [[] for _ in requests]
        with self._inference(reference) as model:
            step: Any = getattr(model, "module", model)
            for index, one in draw(step, requests, stops, vocabulary, call=model):
                answers[index].append(one)
        return answers

    @torch.no_grad()
    def start_adapters(self, task: Sequence[Example], general: Sequence[Example]) -> None:
        """Before the first step: sets each `A` to the task's directions. One that is not found stays random."""
        if self._sequence:  # No worker has a whole row.
            return
        finder, is_first = DirectionFinder(task, general), dist.get_rank() == 0
        if is_first or self._layout.zero_stage == 3:
            with self._inference(reference=False) as model, watched_by(finder) if is_first else nullcontext():
                model(MicroBatch(finder.examples if is_first else []))
        starts = {}
        for weight in (one.a.weight for one in map(adapter_of, self.step.modules()) if one):
            none = torch.full(zero.whole_shape(weight), torch.nan)
            dist.broadcast(values := finder.found.get(weight, none).to(self._device), 0)
            if values.isfinite().all():
                starts[weight] = values.cpu()
        self._state.set_weights(starts)

    def snapshot(self) -> Shard:
        """This worker's part of a checkpoint, which must go to `write_shard`. Training may go on meanwhile."""
        scalars = _Scalars(updates=self._state.updates, loss_scale=self._loss_scale)
        pieces = self._state.own_pieces(copy=self._layout.checkpoint_copy)
        shard = Shard(dist.get_rank(), pieces, scalars.model_dump(mode="json"))
        self._state_in_use = None if self._layout.checkpoint_copy else shard.written
        return shard

    def restore(self, location: Location, manifest: Manifest, share: float = 1) -> None:
        """Continue from a checkpoint of any layout, or move the weights a `share` of the way to it."""
        scalars = _Scalars.model_validate(manifest.engine)
        self._state.load(location, manifest, scalars.updates, share)
        self._loss_scale = scalars.loss_scale

    def peak_memory_bytes(self) -> int:
        """The most that this worker has held: of its GPU, or else of main memory."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _build_step(self, config: dict[str, Any], *, trains: bool) -> Step:
        spec, layout = self._spec, self._layout
        dtype, sharded = _DTYPES[layout.precision], layout.zero_stage == 3
        sharding = zero.Partitioner(config) if sharded else None
        model = build_model(spec.model, spec.tune, dtype=dtype, device=self._device, seed=spec.seed, sharding=sharding)
        if layout.reference != "none":
            _without_base_dropout(model)
        return build_step(
            model if trains else model.requires_grad_(False),
            dtype=dtype,
            activation_checkpointing=layout.activation_checkpointing,
            kept_layers=layout.kept_layers,
            compile=layout.compile,
            sharded=sharded,
            sequence=self._sequence,
        )

    def _accumulate_gradients(
        self, step: int, passes: Sequence[MicroBatch], loss: Loss, loss_scale: float
    ) -> list[Tensor]:
        # DeepSpeed averages gradients over the workers, and the step's loss is a sum over them.
        factor = self._layout.workers * zero.set_loss_scale(self._deepspeed.optimizer, loss_scale)
        log_probs = []
        for index, micro_batch in enumerate(passes):
            _seed_dropout(self._device, self._spec.seed, step, dist.get_rank(), index)
            self._deepspeed.set_gradient_accumulation_boundary(index == len(passes) - 1)
            output = self._deepspeed(micro_batch)
            part = loss(micro_batch.examples, output)
            # Zero times a loss that is not finite is NaN. It spoils the gradient, and so every worker skips the step.
            self._deepspeed.backward(part * (factor + 0 * part.detach()), scale_wrt_gas=False)
            log_probs.append(output.log_probs.detach())
        return log_probs

    @contextmanager
    def _inference(self, reference: bool) -> Iterator[nn.Module]:
        if reference and self._frozen_copy is not None:
            yield self._frozen_copy
            return
        if reference and self._layout.reference != "adapter":
            raise ValueError("This run has no reference model beside it.")
        self._deepspeed.eval()
        try:
            with self.step.model.disable_adapter() if reference else nullcontext():  # type: ignore[operator]
                yield self._deepspeed
        finally:
            self._deepspeed.train()


def _by_example(log_probs: list[Tensor], passes: Sequence[MicroBatch]) -> list[Tensor]:
    counts = [example.scored_tokens for micro_batch in passes for example in micro_batch.examples]
    return list(torch.cat(log_probs).cpu().split(counts)) if counts else []


def _without_base_dropout(model: nn.Module) -> None:
    """Its noise would pass for a difference from the reference. The adapters' own is the user's choice."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        elif isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0


def _adamw(model: nn.Module, spec: JobSpec, zero_stage: int) -> torch.optim.AdamW:
    """Matrices decay; biases and the weights of norms do not."""
    train, trainable = spec.train, [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": parameters, "weight_decay": train.weight_decay if matrices else 0.0}
        for matrices in (True, False)
        if (parameters := [p for p in trainable if (len(zero.whole_shape(p)) > 1) == matrices])
    ]
    settings: dict[str, Any] = {"betas": spec.betas, "eps": train.eps, "fused": True}
    if zero_stage == 0:
        return ReplicatedAdamW(groups, max_grad_norm=train.max_grad_norm, **settings)
    return torch.optim.AdamW(groups, **settings)


def _seed_dropout(device: torch.device, *numbers: int) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)
