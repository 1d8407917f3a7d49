"""Models that ZeRO finds hard: routed experts, frozen parts, damaged files, other kinds of adapter."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from mixtune.errors import UserError
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.models.build import count_parameters
from tests.support.models import VOCAB_SIZE, save_tiny_model, tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import KEEPS_GRADIENT, examples, job, layout, plain_gradients, train, train_step
from tests.trainers.engine import routed_model

BATCH = examples((3, 2), (2, 1), (4, 3))


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_workers_may_reach_different_expert_modules(tmp_path, zero_stage):
    config = {"vocab_size": VOCAB_SIZE, "width": 8, "experts": 8}
    module = routed_model.build(config)
    torch.save({"weights": module.state_dict(), "config": config}, tmp_path / "model.pt")
    model = {"factory": f"{routed_model.__name__}:build", "weights": str(tmp_path / "model.pt")}
    spec = job(model | {"weights_key": "weights", "config_key": "config"}, tune={"method": "full"}, **KEEPS_GRADIENT)

    trained = train(spec, layout(2, zero_stage), [BATCH[::-1], BATCH], tmp_path / "end", learning_rate=0)

    torch.testing.assert_close(trained.checkpoint.tensors("exp_avg"), plain_gradients(module, BATCH)[1])


def test_a_missing_expert_is_fatal_under_zero3_and_nobody_hangs(tmp_path):
    file = save_tiny_model(tmp_path, "qwen3_moe") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.experts.2.down_proj.weight"]
    save_file(tensors, file)
    spec = job(tmp_path, tune={"method": "full"})

    def refusal():
        with pytest.raises(UserError) as error:
            Engine(spec, layout(2, 3))
        return error.value.message

    assert ["model.layers.1.mlp.experts" in message for message in on_ranks(2, refusal)] == [True, True]


def test_frozen_experts_stay_bit_identical_and_get_no_gradient(model_folder):
    spec = job(model_folder("qwen3_moe"), tune={"method": "full", "freeze": ["experts", "router"]})

    def trained():
        engine = Engine(spec, layout(2, 2))
        train_step(engine, 1, BATCH)
        assert all(parameter.grad is None for parameter in engine.step.model.parameters())
        return engine.step.model.state_dict(), count_parameters(engine.step.model)[1]

    after, frozen = on_ranks(2, trained)[0]
    before = tiny_model("qwen3_moe").state_dict()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".mlp." in name}
    assert frozen == sum(before[name].numel() for name in unchanged)


def test_an_adapter_from_zero3_is_whole_and_gives_the_trained_loss_in_peft(model_folder, tmp_path):
    where = layout(3, 3, activation_checkpointing=True)
    spec = job(model_folder(), tune={"rank": 1, "alpha": 2})
    checkpoint = train(spec, where, [BATCH], tmp_path / "1", each=1).checkpoint
    (loss,) = train(spec, where, [BATCH], tmp_path / "2", start=checkpoint).losses(where)

    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=1, lora_alpha=2, target_modules="all-linear"))
    assert not model.load_state_dict(checkpoint.tensors(), strict=False).unexpected_keys
    assert sum(plain_gradients(model, BATCH)[0]) == pytest.approx(loss, rel=1e-5)
    assert loss < 0.99 * sum(plain_gradients(tiny_model(), BATCH)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "tune", "zero_stage"),
    [
        ("llama", {"dora": True}, 3),
        ("llama", {"quantize": "4bit"}, 2),
        ("gpt2", {"also_train": ["embeddings"]}, 3),
        ("llama", {"targets": ["q_proj", "lm_head"]}, 3),
        ("gemma3", {"method": "full"}, 3),
    ],
    ids=["dora", "4bit", "tied-embeddings", "adapted-head", "vision-tower"],
)
def test_other_ways_to_tune_give_the_same_result_when_divided(model_folder, tmp_path, arch, tune, zero_stage):
    spec = job(model_folder(arch), tune=tune, eps=1e-4, **KEEPS_GRADIENT)
    layouts = [layout(), layout(2, zero_stage, activation_checkpointing=True)]
    plain, divided = (train(spec, one, [BATCH, BATCH], tmp_path / str(one.workers)).checkpoint for one in layouts)
    torch.testing.assert_close(divided.tensors("exp_avg"), plain.tensors("exp_avg"), atol=1e-5, rtol=1e-4)
