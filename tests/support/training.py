"""Drive the engine on forked ranks, and compute what it should give with plain transformers and PEFT."""

from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import peft
import torch
import torch.distributed as dist
from torch.nn import functional

from mixtune.runs.checkpoints import Manifest, merge_records
from mixtune.runs.storage import Location
from mixtune.spec import parse_spec
from mixtune_data.batch import Counts, Example
from mixtune_trainers.checkpoints.shards import Piece, Shard, ShardReader, write_shard
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.objectives.sft import CrossEntropy
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.loss import StepLoss
from tests.support.models import VOCAB_SIZE
from tests.support.ranks import on_ranks

# With no momentum and no clipping, Adam's first moment is the last step's gradient.
KEEPS_GRADIENT = {"betas": [0, 0.999], "max_grad_norm": 0}


def job(model, *, tune=None, **train):
    model = model if isinstance(model, dict) else str(model)
    sources = [{"name": "client", "path": "rows.jsonl"}]
    return parse_spec({"model": model, "sources": sources, "tune": tune or {}, "train": train})


def layout(workers=1, zero_stage=0, **settings):
    return replace(Layout(workers, "cpu", "fp32", zero_stage, "none", 1024, False, False, 1), **settings)


def examples(*sizes, seed=0):
    """Random examples of (tokens, targets); the targets are the last tokens."""
    random = np.random.default_rng(seed)
    return [
        Example("client", random.integers(3, VOCAB_SIZE - 3, n, dtype=np.int32), np.arange(n) >= n - targets)
        for n, targets in sizes
    ]


def dealt(batch, ranks, each=2):
    """Micro-batches of `each` examples, handed to the ranks in turn; fillers make up the last round."""
    micro_batches = [batch[start : start + each] for start in range(0, len(batch), each)]
    micro_batches += [[]] * (-len(micro_batches) % ranks)
    return [micro_batches[rank::ranks] for rank in range(ranks)]


class StepOutcome(NamedTuple):
    example_losses: list
    grad_norm: float
    skipped: bool


def train_step(engine, step, batch, learning_rate=1e-2, each=2):
    mine = dealt(batch, engine.data_ranks, each)[engine.data_rank]
    loss = StepLoss({"client": CrossEntropy()}, {"client": Counts.of(batch)}, mine, scorer=mock.Mock())
    result = engine.train_step(step, mine, loss, learning_rate)
    return StepOutcome([-float(own.sum()) for own in result.log_probs], result.grad_norm, result.skipped)


def evaluate(engine, micro_batches):
    return [-float(own.sum()) for examples in micro_batches for own in engine.log_probs(examples)]


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    manifest: Manifest

    def tensors(self, kind="weight"):
        reader = ShardReader(self.location, self.manifest)
        return {name: reader.whole(name, kind) for name in self.manifest.parameters}


def save(engine, folder):
    records = [None] * dist.get_world_size()
    dist.all_gather_object(records, write_shard(engine.snapshot(), Location(folder)))
    return Checkpoint(Location(folder), merge_records(0, records))


def checkpoint_of(model, folder):
    """A checkpoint that holds the model's trainable weights and an untouched optimizer."""
    pieces = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            weight = parameter.detach().flatten()
            zeros = torch.zeros_like(weight)
            pieces.append(Piece(name, parameter.shape, 0, {"weight": weight, "exp_avg": zeros, "exp_avg_sq": zeros}))
    shard = Shard(0, pieces, {"updates": 0, "loss_scale": {"value": 2.0**16, "good_steps": 0}})
    return Checkpoint(Location(folder), merge_records(0, [write_shard(shard, Location(folder))]))


@dataclass(frozen=True)
class Trained:
    steps: list
    """For each rank, each step's result."""
    checkpoint: Checkpoint

    def losses(self, layout):
        """Each step's summed loss."""
        ranks = self.steps[:: layout.sequence_parallel]
        return [sum(sum(result.example_losses) for result in results) for results in zip(*ranks, strict=True)]


def train(spec, layout, batches, folder, *, start=None, first_step=1, **step_settings):
    """Train on `batches` in fresh processes, from the checkpoint `start` if there is one, and save into `folder`."""

    def on_each_rank():
        torch.compiler.set_stance("force_eager")  # The ternary layers would compile their quantisers.
        engine = Engine(spec, layout)
        if start:
            engine.restore(start.location, start.manifest)
        results = [train_step(engine, step, batch, **step_settings) for step, batch in enumerate(batches, first_step)]
        return results, save(engine, folder)

    ranks = on_ranks(layout.workers, on_each_rank)
    return Trained([results for results, _ in ranks], ranks[0][1])


def with_random_adapters(model, targets="all-linear"):
    """PEFT starts one matrix of each pair at zero, which would hide the gradient of the other."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)


def plain_gradients(model, batch):
    """Each example's loss, and the gradient of the mean over all targets, from one example at a time."""
    model.zero_grad()
    losses = []
    for example in batch:
        ids, targets = torch.from_numpy(example.input_ids).long(), torch.from_numpy(example.loss_mask)
        with torch.compiler.set_stance("force_eager"):
            logits = model(input_ids=ids[None])[0][0]
        loss = functional.cross_entropy(logits[:-1][targets[1:]].float(), ids[targets], reduction="sum")
        (loss / sum(example.loss_tokens for example in batch)).backward()
        losses.append(loss.item())
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return losses, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trainable.items()}
