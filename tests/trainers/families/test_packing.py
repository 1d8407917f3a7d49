"""Packed and unpacked gradients agree: with sinks, recurrent layers, RoPE by length, and experts."""

import copy

import numpy as np
import pytest
import torch

from benchmarks.families import random_model, two_layers
from mixtune_trainers.step import recurrent
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.generation import Request, generate
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import Step, StepConfig
from tests.support import training
from tests.support.families import FAMILIES, family_model
from tests.trainers.step.reference import assert_same, example, examples, plain_results, step_results

CPU = torch.device("cpu")
# The last two go through a recurrent layer as one padded batch. Phi's RoPE changes between 32 and 33 tokens.
BATCH = [*examples(), example(32, range(20, 32), seed=5), example(33, range(1, 9), seed=6)]


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_gradients_equal_those_of_one_example_at_a_time(name):
    model = family_model(name)
    step = build_step(copy.deepcopy(model), dtype=torch.float32, activation_checkpointing=True).eval()
    assert {Shortcut.PACKING, Shortcut.CHUNKED_LOSS, Shortcut.EXPERTS} <= step.shortcuts
    assert_same(step_results(step, BATCH), plain_results(model, BATCH))


@pytest.mark.parametrize("name", ["Qwen3-Next 80B-A3B", "gpt-oss-20b"])
def test_adapters_on_experts_equal_pefts_and_can_be_turned_off(name):
    model = random_model(two_layers(name, tiny=True), CPU, torch.float32)
    step = Step(copy.deepcopy(model), StepConfig(frozenset(Shortcut) - {Shortcut.SELF_ATTENTION}))
    assert_same(step_results(step, BATCH), plain_results(model, BATCH))
    ids = torch.arange(3, 20)[None]
    with step.model.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(step.model(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["gpt-oss", "Qwen3.5", "Phi-4-mini"])
def test_what_packs_only_in_training_generates_as_transformers_does(name):
    model, prompt = family_model(name), list(range(20, 31))
    step = Step(copy.deepcopy(model), StepConfig(frozenset({Shortcut.PACKING, Shortcut.EXPERTS}))).eval()
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert [token for _, token in generate(step, [Request(prompt, 6)], (), 384)] == expected[0, -6:].tolist()


@pytest.mark.parametrize("name", ["gpt-oss", "Phi-4-mini"])
def test_sinks_and_rope_by_length_survive_a_split_of_the_sequence(published, tmp_path, name):
    spec = training.job(
        published(name), tune={"method": "full", "freeze": ["router"] * (name == "gpt-oss")}, **training.KEEPS_GRADIENT
    )
    batch = training.examples((9, 4), (40, 30), (20, 9))
    whole, split = (
        training.train(spec, layout, [batch], tmp_path / str(layout.workers), each=3).checkpoint.tensors("exp_avg")
        for layout in (training.layout(), training.layout(2, sequence_parallel=2))
    )
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=0)


def test_batches_by_length_are_few_and_pad_under_five_percent():
    lengths = np.random.default_rng(0).integers(40, 400, 80)
    shapes = recurrent.length_batches(np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1]), CPU).shapes
    assert len(shapes) <= 20
    assert lengths.sum() > 0.95 * sum(rows * length for rows, length in shapes)
