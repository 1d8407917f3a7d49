import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models.build import count_parameters, skeleton
from tests.support.models import ARCHITECTURES, save_tiny_model, tiny_model
from tests.support.saved_models import TOKENS, built, edit_json, logits, store, stored, trainable


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_built_model_is_the_stored_one(saved, arch, method):
    model = built(saved(arch), method=method)
    torch.testing.assert_close(logits(model), logits(tiny_model(arch)), atol=1e-6, rtol=0)
    empty = skeleton(ModelSpec(path=str(saved(arch))), TuneSpec(method=method))
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert (trainable(empty), count_parameters(empty)) == (trainable(model), count_parameters(model))


def test_a_bf16_base_has_fp32_adapters_and_exact_rope_frequencies(saved):
    model = built(saved(), dtype=torch.bfloat16, also_train=["embeddings"])
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    assert torch.equal(model.get_base_model().model.rotary_emb.inv_freq, tiny_model().model.rotary_emb.inv_freq)


def test_an_adapter_starts_from_the_seed_and_its_layer_alone(saved):
    def query(**settings):
        return built(saved(), **settings).get_base_model().model.layers[1].self_attn.q_proj.lora_A.default.weight

    assert torch.equal(query(seed=1), query(seed=1, targets=["q_proj"]))
    assert not torch.equal(query(seed=1), query(seed=2))
    assert 0.9 < query().abs().max() * 32**0.5 <= 1


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_dora_starts_as_the_base(saved, arch):
    torch.testing.assert_close(logits(built(saved(arch), dora=True)), logits(tiny_model(arch)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_qlora_starts_as_transformers_own_4bit_model(saved, arch, dora):
    from transformers import BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    reference = AutoModelForCausalLM.from_pretrained(saved(arch), quantization_config=nf4, device_map="cpu")
    model = built(saved(arch), quantize="4bit", dora=dora)
    torch.testing.assert_close(logits(model), reference.train()(TOKENS).logits, atol=1e-4, rtol=0)
    assert (logits(model) - logits(tiny_model(arch))).abs().max() > 1e-2
    assert count_parameters(model) == count_parameters(built(saved(arch), dora=dora))
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_ternary_layers_have_the_gradients_of_transformers_own(saved):
    model, reference = built(saved("bitnet"), method="full"), tiny_model("bitnet")
    for each in (model, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad, atol=1e-6, rtol=0)


def test_sharded_and_pickled_files_load_alike(saved, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "sharded", max_shard_size="5KB")
    pickled = shutil.copytree(saved("gpt2"), tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny_model("gpt2").transformer.state_dict(), pickled / "pytorch_model.bin")  # No prefix, as on the Hub.
    assert torch.equal(logits(built(tmp_path / "sharded")), logits(built(saved("qwen3_moe"))))
    assert torch.equal(logits(built(pickled)), logits(built(saved("gpt2"))))

    next((tmp_path / "sharded").glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match=r"model-00002-of-\d+.safetensors is missing"):
        built(tmp_path / "sharded")


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("lm_head.weight", None, "lacks the tensor lm_head.weight"),
        ("model.layers.1.mlp.experts.2.up_proj.weight", None, "do not add up to model.layers.1.mlp.experts.gate_up"),
        ("model.layers.1.mlp.experts.3.down_proj.weight", None, r"experts.down_proj has the shape \[3, 32, 16\]"),
        ("model.norm.weight", torch.ones(1), r"model.norm.weight has the shape \[1\]"),
        ("lm_head.weight", torch.ones(96, 32, dtype=torch.uint8), "stored as uint8: it is packed"),
        ("lm_head.weight", torch.ones(384, 32).to(torch.float8_e4m3fn), "stored as float8_e4m3fn"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_fatal_before_any_worker(tmp_path, name, replacement, message):
    tensors = stored(save_tiny_model(tmp_path, "qwen3_moe")) | {name: replacement}
    store(tmp_path, {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None})
    with pytest.raises(UserError, match=message):
        skeleton(ModelSpec(path=str(tmp_path)), TuneSpec())


def test_a_file_cut_short_is_named(tmp_path):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        built(tmp_path)


def test_a_head_that_differs_from_the_embeddings_is_not_tied_to_them(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", tie_word_embeddings=True)
    assert torch.equal(logits(built(tmp_path, method="full")), logits(tiny_model()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "bitnet"}}, "packed for inference"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
        ({"model_type": "t5"}, "t5 is no decoder-only"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "bert is no decoder-only"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "set model.trust_remote_code"),
    ],
)
def test_a_model_that_cannot_train_is_refused_by_name(tmp_path, config, message):
    edit_json(save_tiny_model(tmp_path) / "config.json", **config)
    with pytest.raises(UserError, match=message):
        skeleton(ModelSpec(path=str(tmp_path)), TuneSpec())


def test_fp8_blocks_and_fp4_experts_load_dequantised(tmp_path):
    tensors = {name: tensor.clone() for name, tensor in stored(save_tiny_model(tmp_path, "deepseek_v4")).items()}
    dense, expert = "model.layers.0.attn.wq_a", "model.layers.1.ffn.experts.2.w2"  # [16, 32] and [32, 16]
    tensors[f"{dense}.weight"] = torch.full((16, 32), 1.5).to(torch.float8_e4m3fn)
    tensors[f"{dense}.weight_scale_inv"] = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    tensors[f"{expert}.weight"] = torch.full((32, 8), 0xF1, dtype=torch.uint8).view(torch.int8)  # 0.5, then -6
    tensors[f"{expert}.scale"] = torch.tensor([[1.0, 4.0]] * 32).to(torch.float8_e8m0fnu)
    store(tmp_path, tensors)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [12, 12]})

    layers = built(tmp_path, method="full").model.layers
    weight = layers[0].self_attn.q_a_proj.weight
    assert weight[11].tolist() == [1.5] * 12 + [3.0] * 12 + [4.5] * 8
    assert weight[12].tolist() == [6.0] * 12 + [7.5] * 12 + [9.0] * 8
    assert layers[1].mlp.experts.down_proj[2, 0].tolist() == [0.5, -6.0] * 4 + [2.0, -24.0] * 4


def test_each_parameter_is_partitioned_once_also_when_tied(saved):
    class Emptying:
        def __init__(self):
            self.seen = []

        def partition(self, parameter):
            self.seen.append(parameter)
            parameter.data = torch.empty(0)

    model = built(saved("gemma2"), sharding=(sharding := Emptying()), dora=True)
    assert sorted(map(id, sharding.seen)) == sorted(map(id, model.parameters()))


def test_importing_bitsandbytes_asks_the_hub_for_no_kernel():
    """It does so only with bf16 instructions, so they are pretended."""
    code = """
import importlib.machinery, sys, kernels
kernels.get_kernel = lambda *args, **options: sys.exit("asked")
load = importlib.machinery.SourceFileLoader.exec_module
def with_bf16(loader, module):
    load(loader, module)
    if module.__name__ == "bitsandbytes.functional":
        module.has_avx512bf16 = lambda: True
importlib.machinery.SourceFileLoader.exec_module = with_bf16
from mixtune_trainers.imports import bitsandbytes
print(bitsandbytes().backends.cpu.ops.gemm_4bit_forward_kernel)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("None\n", "")
