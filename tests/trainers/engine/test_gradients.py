"""In every layout, the engine's gradient is that of the mean loss over all targets of the step."""

import pytest
import torch

from mixtune.errors import UserError
from mixtune_trainers.engine.engine import Engine
from tests.support.models import HYBRID, tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import (
    KEEPS_GRADIENT,
    checkpoint_of,
    dealt,
    evaluate,
    examples,
    job,
    layout,
    plain_gradients,
    train,
    with_random_adapters,
)

# Three micro-batches of two or one: on two workers, one gets a filler.
BATCH = examples((9, 1), (12, 3), (33, 20), (70, 60), (17, 8))
METHODS = ["lora", "full"]


@pytest.fixture
def agrees(model_folder, tmp_path):
    def check(layout, method, arch="llama", batch=BATCH, each=2, tolerance=1e-5, **config):
        if arch in ("qwen3_moe", "deepseek_v4", HYBRID):
            config["router_aux_loss_coef"] = 0.0  # A balancing loss depends on which tokens share a micro-batch.
        model, start, tune = tiny_model(arch, **config), None, {"method": method}
        if method == "lora":
            targets = {"gpt2": ["c_attn", "c_fc"], "deepseek_v4": ["q_b_proj", "kv_proj", "o_b_proj"]}.get(arch)
            targets = targets or ["q_proj", "v_proj", "o_proj"] * (arch != "llama")
            tune |= {"targets": targets} if targets else {}
            model = with_random_adapters(model, targets or "all-linear")
            start = checkpoint_of(model, tmp_path / "start")
        losses, gradients = plain_gradients(model, batch)

        spec = job(model_folder(arch, **config), tune=tune, **KEEPS_GRADIENT)
        # The first step changes no weight; the second would show anything that it left behind.
        trained = train(spec, layout, [batch[::-1], batch], tmp_path / "end", start=start, learning_rate=0, each=each)

        torch.testing.assert_close(trained.checkpoint.tensors("exp_avg"), gradients, atol=tolerance, rtol=tolerance)
        norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        for rank, (_, result) in enumerate(trained.steps):
            mine = dealt(losses, layout.data_ranks, each)[rank // layout.sequence_parallel]
            assert result.example_losses == pytest.approx([loss for part in mine for loss in part], rel=tolerance)
            assert result.grad_norm == pytest.approx(norm, rel=10 * tolerance)

    return check


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("workers", "zero_stage"), [(1, 0), (1, 3), (2, 0), (2, 1), (2, 2), (2, 3)])
def test_every_zero_stage_gives_the_gradient_of_the_global_token_mean(agrees, workers, zero_stage, method):
    agrees(layout(workers, zero_stage), method)


@pytest.mark.parametrize("each", [1, 5])
def test_the_size_of_micro_batches_does_not_matter(agrees, each):
    agrees(layout(2, 2), "full", each=each)


@pytest.mark.parametrize("method", METHODS)
def test_activation_checkpointing_under_zero3_changes_nothing(agrees, method):
    agrees(layout(2, 3, activation_checkpointing=True, kept_layers=int(method == "full")), method)


@pytest.mark.parametrize(
    ("zero_stage", "offload", "method"),
    [(1, "optimizer", "full"), (2, "optimizer", "lora"), (3, "optimizer", "full"), (3, "all", "lora")],
)
def test_offload_changes_nothing(agrees, zero_stage, offload, method):
    agrees(layout(2, zero_stage, offload=offload), method)


def test_under_zero3_a_tied_head_gets_the_gradient_of_both_its_uses(agrees):
    agrees(layout(2, 3), "full", tie_word_embeddings=True)


ARCHITECTURES = ["mistral", "gpt2", "gemma2", "qwen3_moe", "deepseek_v4", "bitnet", HYBRID]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_architecture_agrees_under_zero3(agrees, arch):
    agrees(layout(2, 3), "full", arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("method", "where"),
    [("full", layout(2, 2)), ("lora", layout(2, 3, activation_checkpointing=True))],
    ids=["full-zero2", "lora-zero3-checkpointing"],
)
def test_each_architecture_agrees_in_other_layouts(agrees, monkeypatch, arch, method, where):
    if (arch, method) == ("bitnet", "lora"):
        # Weights stay ternary. The fused adapters sum in another order, and the last bit of an activation can decide
        # which 8-bit level it is rounded to.
        monkeypatch.setattr("transformers.integrations.bitnet.ActQuant.apply", lambda activations: activations)
        monkeypatch.setattr("mixtune_trainers.models.ternary._eight_bit", lambda activations: activations)
    agrees(where, method, arch)


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_workers_may_use_different_experts(agrees, zero_stage):
    agrees(layout(2, zero_stage), "full", "qwen3_moe", examples((2, 1), (3, 2)), each=1, num_experts=16)


@pytest.mark.parametrize(
    ("workers", "degree", "zero_stage", "method", "arch"),
    [
        (2, 2, 0, "lora", "llama"),
        (4, 2, 3, "full", "llama"),
        (4, 4, 1, "full", "mistral"),  # A sliding window, and fewer key heads than workers.
        (2, 2, 2, "full", "gpt2"),
        (2, 2, 0, "full", "gemma2"),
        (2, 2, 2, "full", "deepseek_v4"),
        pytest.param(4, 2, 3, "full", "deepseek_v4", marks=pytest.mark.slow),
    ],
)
def test_split_sequences_give_the_gradient_of_whole_ones(agrees, workers, degree, zero_stage, method, arch):
    split = layout(workers, zero_stage, sequence_parallel=degree, activation_checkpointing=zero_stage == 3)
    agrees(split, method, arch)


def test_a_worker_may_get_an_odd_share_of_a_sequence_and_none_of_its_targets(agrees):
    agrees(layout(2, sequence_parallel=2), "full", batch=examples((33, 10)))


def test_a_model_that_cannot_be_split_is_refused(model_folder):
    with pytest.raises(UserError, match="sequence_parallel"):
        on_ranks(2, Engine, job(model_folder(HYBRID)), layout(2, sequence_parallel=2))


@pytest.mark.parametrize("zero_stage", [0, 3])
@pytest.mark.parametrize("rows", [1, 5])
def test_evaluation_counts_each_row_once_on_more_workers_than_it_fills(model_folder, zero_stage, rows):
    spec = job(model_folder())

    def on_each_rank():
        engine = Engine(spec, layout(2, zero_stage))
        return evaluate(engine, dealt(BATCH[:rows], 2, 1)[engine.data_rank])

    losses, _ = plain_gradients(tiny_model(), BATCH[:rows])
    assert on_ranks(2, on_each_rank) == [pytest.approx(losses[0::2], rel=1e-5), pytest.approx(losses[1::2], rel=1e-5)]


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_clipped_updates_are_those_of_torchs_adamw(model_folder, tmp_path, zero_stage):
    model = tiny_model()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, 1e-2, (0.8, 0.95), eps=1e-3)  # With so large an eps, Adam shows a wrong scale.
    batches = [BATCH, BATCH[:2], BATCH[2:]]
    for batch in batches:
        plain_gradients(model, batch)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        adam.step()

    settings = {"betas": [0.8, 0.95], "eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.5}
    trained = train(job(model_folder(), tune={"method": "full"}, **settings), layout(2, zero_stage), batches, tmp_path)
    torch.testing.assert_close(trained.checkpoint.tensors(), dict(model.named_parameters()), atol=2e-6, rtol=0)
