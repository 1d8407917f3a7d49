"""Routed experts: stored in MXFP4, kept in four bits, and with adapters."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models import quantize
from mixtune_trainers.models.as_trained import as_seen_in_4bit
from mixtune_trainers.models.base import open_base
from mixtune_trainers.models.build import build_model, count_parameters, skeleton
from mixtune_trainers.step.build import build_step
from tests.support import training
from tests.support.families import family_model
from tests.support.models import save_tiny_model
from tests.trainers.step.reference import examples, plain_results, step_results

STACK = "model.layers.1.mlp.experts.gate_up_proj"
WITH_EXPERTS = {"targets": ["all-linear", "experts"]}


def built(folder, **tune):
    return build_model(ModelSpec(path=str(folder)), TuneSpec(**tune), dtype=torch.float32, device="cpu", seed=0)


def test_mxfp4_is_read_as_transformers_reads_it(published):
    stored, model = load_file(published("gpt-oss") / "model.safetensors"), built(published("gpt-oss"), method="full")
    for stack in (STACK, STACK.replace("gate_up", "down")):
        expected = convert_moe_packed_tensors(stored[f"{stack}_blocks"], stored[f"{stack}_scales"])
        assert torch.equal(model.get_parameter(stack), expected.float())


def test_mxfp4_without_its_scales_is_refused(published, tmp_path):
    shutil.copytree(published("gpt-oss"), tmp_path, dirs_exist_ok=True)
    stored = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: one.clone() for name, one in stored.items() if name != f"{STACK}_scales"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=f"lacks the tensor {STACK}"):
        built(tmp_path)


def test_four_bit_experts_compute_with_the_values_that_the_export_gives_them(published, monkeypatch):
    monkeypatch.setattr(quantize, "_MOST_AT_ONCE", 3 * 32 * 32)  # In two unequal parts.
    folder = published("Qwen3 MoE")
    model = built(folder, quantize="4bit")
    assert model.get_base_model().get_parameter(STACK).dtype == torch.uint8
    assert count_parameters(model) == count_parameters(built(folder))
    base, twin = open_base(ModelSpec(path=str(folder))), built(folder)
    seen = as_seen_in_4bit(base, training.job(folder, tune={"quantize": "4bit"}))
    for group in base.groups:
        for name, value in group.to_parameters(lambda name: seen[name].read()).items():
            owner, _, own = name.rpartition(".")
            layer = twin.get_base_model().get_submodule(owner)
            getattr(getattr(layer, "base_layer", layer), own).data = value
    assert not torch.equal(twin.get_base_model().get_parameter(STACK), family_model("Qwen3 MoE").get_parameter(STACK))
    found = step_results(build_step(model, dtype=torch.float32), examples())
    torch.testing.assert_close(found, plain_results(twin, examples()), atol=1e-4, rtol=1e-5)


def test_experts_stay_whole_if_asked_and_in_a_run_from_before_the_setting(published, tmp_path):
    folder, run = published("Qwen3 MoE"), RunFolder(Location(tmp_path))
    settings = training.job(folder, tune={"quantize": "4bit"}).model_dump(mode="json")
    assert settings["tune"].pop("quantize_experts")
    run.spec_file.write_bytes(json.dumps(settings).encode())
    model = built(folder, **run.read_spec().tune.model_dump()).get_base_model()
    assert model.get_parameter(STACK).is_floating_point()
    assert model.model.layers[0].self_attn.q_proj.base_layer.weight.dtype == torch.uint8


@pytest.mark.parametrize("tune", [WITH_EXPERTS, {"dora": True}], ids=["experts", "dora"])
def test_four_bit_weights_that_are_divided_give_the_gradients_of_whole_ones(published, tmp_path, tune):
    import bitsandbytes  # noqa: F401  Once, and not on each rank.

    spec = training.job(published("Qwen3 MoE"), tune=tune | {"quantize": "4bit"}, **training.KEEPS_GRADIENT)
    batches = [training.examples((9, 4), (20, 9), (5, 2), (12, 11), seed=seed) for seed in (0, 1)]
    whole, divided = (
        training.train(spec, layout, batches, tmp_path / str(layout.workers)).checkpoint.tensors("exp_avg")
        for layout in (training.layout(), training.layout(3, 3, activation_checkpointing=True))
    )
    assert all(gradient.any() for gradient in whole.values())
    torch.testing.assert_close(divided, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"dora": True}, "do not work with tune.dora"),
        ({"dropout": 0.1}, "do not work with tune.dropout"),
        ({"also_train": ["down_proj_bias"]}, "gives the same experts an adapter"),
    ],
)
def test_what_cannot_go_with_adapters_on_experts_is_refused(published, tune, message):
    with pytest.raises(UserError, match=message):
        skeleton(ModelSpec(path=str(published("gpt-oss"))), TuneSpec(**WITH_EXPERTS, **tune))


def test_experts_take_adapters_only_by_their_group_and_where_they_are_not_frozen(published):
    def adapted(**tune):
        model = skeleton(ModelSpec(path=str(published("Qwen3-Next"))), TuneSpec(**tune))
        return sorted(model.peft_config["default"].target_parameters or [])

    assert adapted() == adapted(targets=["down_proj"]) == []
    assert adapted(targets=["experts"], freeze=["layers.0"]) == [STACK.replace("gate_up", "down"), STACK]


def test_an_adapter_on_experts_can_be_the_start_of_a_run_but_not_half_of_one(tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    base, ids = save_tiny_model(tmp_path / "base", "qwen3_moe"), torch.arange(3, 20)[None]

    def saved(*stacks):
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=list(stacks), init_lora_weights=False)
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        model.save_pretrained(tmp_path / str(len(stacks)))
        return model

    both = saved("experts.gate_up_proj", "experts.down_proj")
    torch.testing.assert_close(built(tmp_path / "2", method="full")(ids).logits, both(ids).logits, atol=1e-5, rtol=0)
    saved("experts.down_proj")
    with pytest.raises(UserError, match="The adapter does not fit"):
        built(tmp_path / "1")
