"""Targets' log-probabilities without the full logits: only rows that predict a target are scored, a chunk at a time.

A chunk's gradient is computed while its logits are at hand, so they are neither kept nor made twice. The exception is
a head that trains under a loss that weighs targets unequally, since the weights are known only in the backward pass.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mixtune_trainers.step.kernels import Kernels
from mixtune_trainers.step.packing import Targets
from mixtune_trainers.step.precision import compute_dtype, without_autocast
from mixtune_trainers.step.products import CPU_CACHED_VALUES

CPU_CHUNK_LOGITS = 2**24
GPU_CHUNK_LOGITS = 2**27
CHOSEN_LOGITS = 2**13  # At once. Each takes a copy of its row and of its weights.


def log_probs_of_logits(logits: Tensor, targets: Targets) -> Tensor:
    """The plain way. logits: [rows, vocabulary]."""
    scored = logits.index_select(0, targets.rows[targets.originals])
    return scored.log_softmax(-1, torch.float32)[targets.original_of, targets.labels]


class Transform(NamedTuple):
    """What a model does to its head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float
    softcap: float | None

    @classmethod
    def of(cls, config: Any) -> "Transform":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@dataclass(frozen=True)
class ChunkedHead:
    module: nn.Module
    transform: Transform
    vocabulary: int
    kernels: Kernels
    sharded: bool

    @contextmanager
    def scoring(self, targets: Targets, *, summed: bool) -> Iterator[list[Tensor]]:
        """In here, a call of the head puts the log-probabilities in the list and gives the model one stand-in logit.

        The model's own forward pass thus still runs whole, with its balancing loss, and the head's weight is read
        inside the head's call, which is where ZeRO-3 gathers it. Our hook is the newest, so it runs after ZeRO-3's.
        """
        scored: list[Tensor] = []

        def divert(_module: nn.Module, _inputs: object, log_probs: Tensor) -> Tensor:
            scored.append(log_probs)
            return log_probs.new_zeros(1, 1, 1)

        forward = self.module.forward
        self.module.forward = partial(self._log_probs, forward, targets, summed)
        try:
            with self.module.register_forward_hook(divert):
                yield scored
        finally:
            self.module.forward = forward

    def _log_probs(self, forward: Callable[[Tensor], Tensor], targets: Targets, summed: bool, hidden: Tensor) -> Tensor:
        head, originals, original_of = self.module, targets.originals, targets.original_of
        rows = hidden.squeeze(0).index_select(0, targets.rows[originals]).to(compute_dtype(hidden))
        chunk = _chunk_rows(len(rows), (CPU_CHUNK_LOGITS if rows.is_cpu else GPU_CHUNK_LOGITS) // self.vocabulary)
        if type(head) is not nn.Linear or head.bias is not None:
            return self._by_own_code(forward, rows, targets, chunk)
        with without_autocast(rows):
            summed = summed and targets.width == 1
            job = _Job(targets.labels[originals], chunk, self.transform, self.kernels, torch.is_grad_enabled(), summed)
            log_probs: Tensor = _LinearLogProbs.apply(rows, head.weight, job)
        if targets.width == 1:
            return log_probs
        # An alternative is as much less likely than its original as its logit is lower.
        chosen = partial(checkpoint, _chosen_logits, head, rows.float(), use_reentrant=False, preserve_rng_state=False)
        parts = map(chosen, original_of.split(CHOSEN_LOGITS), targets.labels.split(CHOSEN_LOGITS))
        logits = self.transform(torch.cat(list(parts)))
        return log_probs[original_of] + (logits - logits[originals][original_of])

    def _by_own_code(self, forward: Callable[[Tensor], Tensor], rows: Tensor, targets: Targets, chunk: int) -> Tensor:
        """For a head with a bias, an adapter or a quantiser. Under ZeRO-3 all ranks must call it alike."""

        def score(rows: Tensor, labels: Tensor) -> Tensor:
            return self.transform(forward(rows)).log_softmax(-1).gather(1, labels)

        columns = torch.arange(len(targets.labels), device=rows.device) - targets.originals[targets.original_of]
        places = (targets.original_of, columns)
        labels = targets.labels.new_zeros(len(rows), targets.width).index_put_(places, targets.labels)
        if self.sharded:
            return score(rows, labels)[places]
        parts = zip(rows.split(chunk), labels.split(chunk), strict=True)
        return torch.cat([checkpoint(score, *part, use_reentrant=False) for part in parts])[places]


def _chosen_logits(head: nn.Linear, rows: Tensor, places: Tensor, labels: Tensor) -> Tensor:
    return (rows.index_select(0, places) * F.embedding(labels, head.weight)).sum(1)


def _chunk_rows(rows: int, most: int) -> int:
    """Nearly equal chunks of about `most` rows or fewer, in multiples of the 16 that matrix kernels work on."""
    chunks = math.ceil(rows / max(most, 1))
    return 16 * math.ceil(rows / chunks / 16) if rows else 1


class _Job(NamedTuple):
    labels: Tensor
    chunk_rows: int
    transform: Transform
    kernels: Kernels
    with_gradients: bool
    summed: bool


def _cross_entropy(logits: Tensor, labels: Tensor, job: _Job) -> tuple[Tensor, Tensor]:
    if not logits.is_cpu or logits.dtype == torch.float32:
        return job.kernels.cross_entropy(logits, labels, *job.transform)
    # The kernel works on an fp32 copy, which for a few rows stays in the cache. The gradient replaces the logits.
    rows, losses = max(1, CPU_CACHED_VALUES // logits.shape[1]), []
    for part, own_labels in zip(logits.split(rows), labels.split(rows), strict=True):
        own_losses, grad = job.kernels.cross_entropy(part, own_labels, *job.transform)
        losses.append(own_losses)
        part.copy_(grad)
    return torch.cat(losses), logits


def _chunks(rows: Tensor, job: _Job) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(rows.split(job.chunk_rows), job.labels.split(job.chunk_rows), strict=True)


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, parameter: Tensor, job: _Job) -> Tensor:
        for_rows, for_weight = (job.with_gradients and needed for needed in ctx.needs_input_grad[:2])
        weight, products = parameter.to(rows.dtype), job.kernels.products
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if for_weight and job.summed else None
        losses, grad_rows = [], []
        for chunk, labels in _chunks(rows, job):
            chunk_losses, grad = _cross_entropy(products.logits(chunk, weight), labels, job)
            losses.append(chunk_losses)
            if for_rows:
                grad_rows.append(products.sum([(grad, weight)]))
            if grad_weight is not None:
                products.add(grad_weight, grad.T, chunk)
            del grad  # Before the next chunk's logits are made.
        inputs = (rows, parameter) if for_weight else (None, None)
        ctx.save_for_backward(torch.cat(grad_rows) if for_rows else None, grad_weight, *inputs)
        ctx.job = job
        return -torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # The saved gradients are those of the cross-entropy. They are scaled in fp32, because the factor holds fp16's
        # loss scale, which itself may not fit in fp16.
        grad_rows, grad_weight, rows, parameter = ctx.saved_tensors
        (grad,) = grads
        is_uniform = len(grad) < 2 or grad.stride(0) == 0  # As a sum leaves it. Comparing values would wait for a GPU.
        if grad_weight is not None and is_uniform:
            grad_weight.mul_(-grad[:1].sum())
        elif rows is not None:
            grad_weight = _weight_gradient(rows, parameter.to(rows.dtype), -grad, ctx.job)
        return None if grad_rows is None else grad_rows.float().mul_(-grad[:, None]), grad_weight, None


def _weight_gradient(rows: Tensor, weight: Tensor, factors: Tensor, job: _Job) -> Tensor:
    """Of the sum of each row's cross-entropy times its factor."""
    total, products = torch.zeros_like(weight, dtype=torch.float32), job.kernels.products
    scale = factors.norm().clamp(min=1e-30)  # Keeps the scaled rows inside the range of fp16.
    scaled = (rows * (factors / scale)[:, None]).to(rows.dtype)
    for (chunk, labels), scaled_chunk in zip(_chunks(rows, job), scaled.split(job.chunk_rows), strict=True):
        products.add(total, _cross_entropy(products.logits(chunk, weight), labels, job)[1].T, scaled_chunk)
    return total.mul_(scale)
