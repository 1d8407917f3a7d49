import re

import pytest
from torch import nn

from mixtune.errors import UserError
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.models.structure import find_groups
from tests.support.models import tiny_model
from tests.support.saved_models import trainable


def tuned(folder, **tune):
    return skeleton(ModelSpec(path=str(folder)), TuneSpec(**tune))


def kinds(names):
    return {re.sub(r".*layers\.\d+\.|\.weight$|\.lora_.*", "", name) for name in names}


def frozen(model):
    return kinds(name for name, parameter in model.named_parameters() if not parameter.requires_grad)


def test_freezing_experts_and_routers_spares_every_other_gate_and_the_shared_experts(saved):
    model = tuned(saved("deepseek_v4"), method="full", freeze=["experts", "router"])
    assert frozen(model) == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate"}
    assert {"mlp.shared_experts.gate_proj", "self_attn.compressor.gate_proj"} < kinds(trainable(model))


def test_shared_experts_include_their_gate_and_a_convolution_is_no_expert():
    groups = {name: kinds(found) for name, found in find_groups(tiny_model("qwen3_next")).items()}
    assert groups == {
        "experts": {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
        "router": {"mlp.gate"},
        "shared_experts": {"mlp.shared_expert_gate", *(f"mlp.shared_expert.{p}_proj" for p in ("gate", "up", "down"))},
        "embeddings": {"model.embed_tokens", "lm_head"},
    }


def test_a_list_of_experts_is_found_whatever_it_is_called():
    block = nn.Module()
    block.crew = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
    block.chooser, block.always = nn.Linear(8, 3), nn.Linear(8, 8, bias=False)
    assert find_groups(block) == {
        "experts": {"crew.0.weight", "crew.1.weight", "crew.2.weight"},
        "router": {"chooser.weight", "chooser.bias"},
        "shared_experts": {"always.weight"},
        "embeddings": set(),
    }


@pytest.mark.parametrize(
    ("freeze", "expected"),
    [
        ("embeddings", {"model.embed_tokens", "lm_head"}),
        ("*norm*", {"input_layernorm", "post_attention_layernorm", "model.norm"}),
        ("model.layers.*.mlp.gate_proj.weight", {"mlp.gate_proj"}),
        ("q_proj", {"self_attn.q_proj"}),
    ],
)
def test_globs_match_whole_names_or_whole_parts(saved, freeze, expected):
    assert frozen(tuned(saved(), method="full", freeze=[freeze])) == expected


def test_default_adapters_leave_out_head_frozen_and_block_diagonal_layers(saved):
    adapted = kinds(trainable(tuned(saved("deepseek_v4"), freeze=["compressor"])))
    attention = {f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv", "o_b")}
    assert adapted == attention | {f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")}


def test_a_layer_that_trains_in_full_gets_no_adapter(saved):
    names = trainable(tuned(saved(), targets=["q_proj"], also_train=["layers.0.self_attn.q_proj"]))
    assert {name.removeprefix("base_model.model.model.layers.") for name in names} == {
        "0.self_attn.q_proj.weight",
        "1.self_attn.q_proj.lora_A.default.weight",
        "1.self_attn.q_proj.lora_B.default.weight",
    }


@pytest.mark.parametrize("tune", [{"method": "full"}, {}, {"targets": ["q_proj"], "also_train": ["embeddings"]}])
def test_a_vision_tower_never_trains(saved, tune):
    model = tuned(saved("gemma3"), **tune)
    assert any("vision_tower" in name for name, _ in model.named_parameters())
    assert all(".language_model." in name for name in trainable(model))
    assert any("q_proj" in name for name in trainable(model))


@pytest.mark.parametrize(
    ("arch", "tune", "message"),
    [
        ("llama", {"freeze": ["experts"]}, "tune.freeze: 'experts' matches no parameter. This model has no experts"),
        ("llama", {"freeze": ["gate"]}, "'gate' matches no parameter"),
        ("llama", {"targets": ["q_proj", "v_prj"]}, "'v_prj' matches no linear layer. Did you mean 'v_proj'"),
        ("gpt2", {"targets": ["q_proj"]}, r"The model has transformer.h.\*.attn.c_attn"),
        ("llama", {"also_train": ["embedings"]}, "tune.also_train: .* Did you mean 'embeddings'"),
        ("qwen3_moe", {"targets": ["router"]}, "cannot take an adapter; tune.also_train"),
        ("llama", {"method": "full", "freeze": ["*"]}, "nothing to train"),
        ("bitnet", {"quantize": "4bit"}, "no plain linear layer"),
        ("bitnet", {"dora": True}, "DoRA rescales"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(saved, arch, tune, message):
    with pytest.raises(UserError, match=message):
        tuned(saved(arch), **tune)
