"""Half precision keeps fp32 master weights, and steps that are not finite change nothing."""

import math

import pytest
import torch
import torch.distributed as dist

from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.engine.loss_scale import GROW_AFTER_STEPS, LossScale
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import (
    KEEPS_GRADIENT,
    checkpoint_of,
    examples,
    job,
    layout,
    plain_gradients,
    save,
    train,
    train_step,
    with_random_adapters,
)

BATCH = examples((9, 4), (21, 12), (14, 13), (6, 2), (11, 5))
FULL = {"method": "full"}


def relative_error(got, expected):
    got, expected = (torch.cat([tensors[name].flatten() for name in expected]) for tensors in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("precision", "method", "zero_stage", "offload"),
    [
        *(("bf16", "full", stage, "none") for stage in (0, 1, 2, 3)),
        ("fp16", "full", 1, "none"),
        ("bf16", "full", 2, "optimizer"),
        ("bf16", "full", 3, "all"),
        ("bf16", "lora", 3, "all"),
        ("fp16", "full", 3, "optimizer"),
        ("fp16", "lora", 0, "none"),
        ("fp16", "lora", 2, "none"),
    ],
)
def test_half_precision_gradients_are_near_those_of_fp32(
    model_folder, tmp_path, precision, method, zero_stage, offload
):
    model = tiny_model() if method == "full" else with_random_adapters(tiny_model())
    start = checkpoint_of(model, tmp_path / "start")
    _, gradients = plain_gradients(model, BATCH)
    spec = job(model_folder(), tune={"method": method}, **KEEPS_GRADIENT)
    where = layout(2, zero_stage, precision=precision, offload=offload)
    trained = train(spec, where, [BATCH[:2], BATCH], tmp_path / "end", start=start, learning_rate=0)
    assert relative_error(trained.checkpoint.tensors("exp_avg"), gradients) < {"bf16": 0.06, "fp16": 0.008}[precision]
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert trained.steps[0][1].grad_norm == pytest.approx(norm, rel=0.02)


@pytest.mark.slow
def test_deepseek_v4_trains_in_bf16_with_frozen_experts_and_split_sequences(model_folder, tmp_path):
    spec = job(model_folder("deepseek_v4"), tune=FULL | {"freeze": ["experts", "router"]}, **KEEPS_GRADIENT)
    where = layout(2, 3, precision="bf16", sequence_parallel=2, activation_checkpointing=True)
    trained = train(spec, where, [BATCH], tmp_path, each=5)
    losses, gradients = plain_gradients(tiny_model("deepseek_v4"), BATCH)
    found = trained.checkpoint.tensors("exp_avg")
    assert trained.losses(where) == pytest.approx([sum(losses)], rel=0.01)
    # Rounding sends a few tokens to other experts, so the bound is looser than for a dense model.
    assert relative_error(found, {name: gradients[name] for name in found}) < 0.2


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_updates_too_small_for_bf16_add_up_and_rope_stays_fp32(model_folder, tmp_path, zero_stage):
    spec = job(model_folder(), tune=FULL)

    def five_steps():
        engine = Engine(spec, layout(1, zero_stage, precision="bf16"))
        before = save(engine, tmp_path / "before")
        for step in range(1, 6):
            train_step(engine, step, BATCH[:2], learning_rate=2e-6)
        return before, save(engine, tmp_path / "after"), engine.step.model.model.rotary_emb.inv_freq

    ((before, after, frequencies),) = on_ranks(1, five_steps)
    # Weights near 1, where bf16 has steps of 0.004 and more. Adam moves each by the learning rate in every step.
    moved = (after.tensors()["model.norm.weight"] - before.tensors()["model.norm.weight"]).abs()
    assert moved.median().item() == pytest.approx(5 * 2e-6, rel=0.05)
    assert torch.equal(frequencies, tiny_model().model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("zero_stage", "precision", "offload"),
    [
        (0, "fp32", "none"),
        (1, "fp32", "none"),
        (2, "bf16", "none"),
        (2, "bf16", "optimizer"),
        (3, "bf16", "none"),
        (2, "fp16", "none"),
    ],
)
def test_an_infinite_gradient_on_one_worker_makes_all_skip(model_folder, tmp_path, zero_stage, precision, offload):
    spec = job(model_folder(), tune=FULL)
    where = layout(2, zero_stage, precision=precision, offload=offload)

    def with_a_bad_step():
        engine = Engine(spec, where)
        train_step(engine, 1, BATCH[:4])
        factor = math.inf if dist.get_rank() == 1 else 1
        hook = engine.step.model.model.norm.weight.register_hook(lambda gradient: gradient * factor)
        bad = train_step(engine, 2, BATCH[1:])
        hook.remove()
        good = train_step(engine, 3, BATCH)
        return (bad.skipped, good.skipped), save(engine, tmp_path / "with")

    ranks = on_ranks(2, with_a_bad_step)
    assert [skipped for skipped, _ in ranks] == [(True, False)] * 2
    assert ranks[0][1].manifest == train(spec, where, [BATCH[:4], BATCH], tmp_path / "without").checkpoint.manifest


def test_a_loss_that_is_not_finite_is_skipped_even_if_its_gradient_is(model_folder):
    spec = job(model_folder())

    def step():
        engine = Engine(spec, layout(2))
        if dist.get_rank() == 0:
            engine.step.register_forward_hook(lambda _, __, out: out._replace(log_probs=out.log_probs - math.inf))
        return train_step(engine, 1, BATCH).skipped

    assert on_ranks(2, step) == [True] * 2


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_fp16_computes_an_overflowing_step_again_and_keeps_the_lower_scale(model_folder, tmp_path, zero_stage):
    batch = examples((5, 1))  # One target: its logit's gradient is near the whole scale, and fp16 ends at 65,504.
    spec = job(model_folder(), tune=FULL, **KEEPS_GRADIENT)
    trained = train(spec, layout(2, zero_stage, precision="fp16"), [batch], tmp_path / "1")
    assert [result.skipped for (result,) in trained.steps] == [False, False]
    assert relative_error(trained.checkpoint.tensors("exp_avg"), plain_gradients(tiny_model(), batch)[1]) < 0.008
    scalars = trained.checkpoint.manifest.engine
    assert scalars["updates"] == 1
    assert 1 < scalars["loss_scale"]["value"] < 2**16

    resumed = train(spec, layout(1, 2, precision="fp16"), [], tmp_path / "2", start=trained.checkpoint)
    assert resumed.checkpoint.manifest.engine == scalars


def test_the_loss_scale_doubles_after_a_stretch_of_good_steps():
    assert LossScale(8, GROW_AFTER_STEPS - 2).after_good_step().after_good_step() == LossScale(16, 0)


def test_a_hopeless_step_reaches_scale_one_in_a_few_attempts():
    assert [scale.value for scale in LossScale().attempts()] == [65536, 32768, 8192, 1024, 64, 2, 1]
