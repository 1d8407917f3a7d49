"""What the step does only on a GPU: its shapes, types and devices on fake CUDA tensors, and its mathematics."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.families import random_model, two_layers
from mixtune_trainers.step import blocked_attention, norm
from mixtune_trainers.step.check import flash_fault
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig
from tests.support.fake_cuda import CUDA, Kernels, backward, fake_cuda, on_fake_cuda
from tests.trainers.step.reference import examples

CPU = torch.device("cpu")
FLASH = {"_varlen_attn", "_varlen_attn_backward", "_fused_rms_norm_backward"}


def on_a_fake_gpu(name, *, lora=True, dtype=torch.bfloat16, flash=True, checkpointing=False, alternatives=0):
    """The operators that ran."""
    model = random_model(two_layers(name, tiny=True), CPU, torch.float32, lora=lora)
    shortcuts = frozenset(Shortcut) - ({Shortcut.SELF_ATTENTION} if "3.5" in name else set())
    batch = examples()
    if alternatives:
        batch = [replace(one, alternatives=np.ones((one.loss_tokens, alternatives), np.int32)) for one in batch]
    with fake_cuda() as mode:
        settings = StepConfig(shortcuts, dtype, flash, activation_checkpointing=checkpointing, device=CUDA)
        step = Step(on_fake_cuda(model, mode, dtype), settings)
        with mode, Kernels() as kernels:
            output = step(MicroBatch(batch, summed=True))
            reached = backward(output.balancing - output.log_probs.sum())
    found = output.log_probs
    assert (found.shape, found.dtype, found.device) == ((84 * (1 + alternatives),), torch.float32, CUDA)
    assert reached == {parameter for parameter in step.parameters() if parameter.requires_grad}
    return kernels.ran


@pytest.mark.parametrize(
    ("name", "settings", "operators"),
    [
        ("Llama 3.1 8B", {"checkpointing": True}, FLASH),
        ("Gemma 3 12B", {"lora": False, "dtype": torch.float16, "flash": False}, {"_softmax_backward_data"}),
        ("gpt-oss-20b", {}, FLASH | {"_grouped_mm", "logaddexp"}),
        ("gpt-oss-20b", {"lora": False, "flash": False}, {"_softmax_backward_data", "_grouped_mm"}),
        ("Qwen3.5 9B", {}, FLASH | {"convolution_backward"}),
        ("Phi-4-mini", {}, FLASH | {"where"}),
        ("Llama 3.1 8B", {"lora": False, "alternatives": 3}, FLASH),
    ],
    ids=[
        "llama",
        "gemma in full on a T4",
        "gpt-oss",
        "gpt-oss in full",
        "linear attention",
        "long rope",
        "self-replay",
    ],
)
def test_the_step_runs_forward_and_backward_on_fake_cuda_tensors(name, settings, operators):
    assert operators <= on_a_fake_gpu(name, **settings)


def test_a_tensor_that_is_left_on_the_cpu_fails_there(monkeypatch):
    monkeypatch.setattr(blocked_attention, "_future", lambda runs, like: torch.zeros(512, 1, 512))
    with pytest.raises(RuntimeError, match="device"):
        on_a_fake_gpu("Llama 3.1 8B", flash=False)


class GpuKernelsByDefinition(TorchDispatchMode):
    """Flash attention as its paper has it: the backward pass knows the softmax only by the output and the lse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        own = {"_varlen_attn": self.forward, "_varlen_attn_backward": self.backward}.get(func._opname)
        if func._opname == "_fused_rms_norm_backward":
            own = decomposition_table[func]
        return (own or func)(*args, **kwargs or {})

    @staticmethod
    def scores(query, key, query_offsets, key_offsets, scale, window):
        rows, columns = torch.arange(len(query)), torch.arange(len(key))
        runs, key_runs = (
            torch.bucketize(rows, query_offsets, right=True),
            torch.bucketize(columns, key_offsets, right=True),
        )
        age = (rows - query_offsets[runs] + key_offsets[runs])[:, None] - columns
        visible = (runs[:, None] == key_runs) & (age >= 0) & (age <= window[0] % len(key))
        return (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~visible, -torch.inf)

    def forward(self, query, key, value, query_offsets, key_offsets, _q, _k, _causal, scale, window, *_):
        key, value = (one.repeat_interleave(2, dim=1) for one in (key, value))
        scores = self.scores(query, key, query_offsets, key_offsets, scale, window)
        return (
            torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).contiguous(),
            scores.logsumexp(-1),
            torch.zeros(2),
        )

    def backward(
        self, grad, query, key, value, output, lse, query_offsets, key_offsets, _q, _k, causal, _r, scale, window
    ):
        assert causal == (window[0] == -1)
        key, value = (one.repeat_interleave(2, dim=1) for one in (key, value))
        weights = (self.scores(query, key, query_offsets, key_offsets, scale, window) - lse[..., None]).exp()
        of_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, value) - (grad * output).sum(-1).T[..., None])
        of_key, of_value = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((of_scores, query), (weights, grad)))
        shared = (one.unflatten(1, (-1, 2)).sum(2) for one in (of_key, of_value))
        return torch.einsum("hqk,khd->qhd", of_scores, key), *shared


@pytest.mark.parametrize("sinks", [False, True])
def test_flash_attention_with_and_without_sinks_equals_the_blocked_one(sinks):
    with GpuKernelsByDefinition():
        assert flash_fault(CPU, torch.float32, head_dim=16, sinks=sinks) is None


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_gpus_norm_equals_the_definition(offset):
    x, weight, grad = torch.randn(5, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(5, 8)
    with GpuKernelsByDefinition():
        found, expected = (
            (output, *torch.autograd.grad(output, (x, weight), grad))
            for output in (
                norm._FusedRmsNorm.apply(x, weight, norm.Norm(0.1, offset)),
                x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * (weight + offset),
            )
        )
    torch.testing.assert_close(found, expected)
