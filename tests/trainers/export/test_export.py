import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.integrations.bitnet import AutoBitLinear

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec
from mixtune_trainers.export.export import check_export, export_run
from tests.support import own_model
from tests.support.models import ARCHITECTURES, END_OF_TURN_ID, save_tiny_model, tiny_model
from tests.support.saved_models import TOKENS, built, edit_json, logits, store, stored

MERGEABLE = [arch for arch in ARCHITECTURES if arch != "bitnet"]


def loaded(folder, **options):
    if "gemma2" in json.dumps([str(folder), *(file.read_text() for file in folder.glob("*config.json"))]):
        options["attn_implementation"] = "eager"
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_same_logits(model, trained):
    torch.testing.assert_close(logits(model), logits(trained), atol=2e-5, rtol=0)


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_full_weights_load_in_transformers_under_the_bases_names(saved, run_of, arch):
    run = run_of(saved(arch), method="full")
    folder = run.export(shard_bytes=50_000)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    assert stored(folder).keys() == stored(saved(arch)).keys()
    assert_same_logits(loaded(folder), run.model)
    assert (logits(run.model) - logits(tiny_model(arch))).abs().max() > 0.1


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_an_adapter_loads_in_peft_and_in_transformers(saved, run_of, arch):
    run = run_of(saved(arch))
    folder = run.export()
    assert all(".lora_" in name for name in stored(folder))
    assert_same_logits(PeftModel.from_pretrained(loaded(saved(arch)), folder), run.model)
    assert_same_logits(loaded(folder), run.model)


@pytest.mark.parametrize("arch", MERGEABLE)
def test_a_merged_adapter_is_the_trained_model(saved, run_of, arch):
    run = run_of(saved(arch))
    assert_same_logits(loaded(run.export(merge=True)), run.model)


@pytest.mark.parametrize(
    ("arch", "tune"),
    [
        ("llama", {"dora": True}),
        ("gpt2", {"dora": True}),
        ("llama", {"also_train": ["embeddings", "*norm*"]}),
        ("gpt2", {"also_train": ["embeddings", "bias"]}),
        ("qwen3_moe", {"also_train": ["router", "layers.1.mlp.experts"]}),
    ],
)
def test_dora_and_whole_parameters_survive_both_exports(saved, run_of, arch, tune):
    run = run_of(saved(arch), **tune)
    assert_same_logits(PeftModel.from_pretrained(loaded(saved(arch)), run.export()), run.model)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(run.export()), run.model)
    assert_same_logits(loaded(run.export(merge=True)), run.model)


@pytest.mark.parametrize(("tune", "tied"), [({"also_train": ["lm_head"]}, True), ({"targets": ["lm_head"]}, False)])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_the_tie_flag_agrees_with_the_tensors_after_training_the_head(saved, run_of, tune, tied):
    base = saved(tie_word_embeddings=True)
    run = run_of(base, **tune)
    folder = run.export(merge=True)
    assert config_of(folder)["tie_word_embeddings"] is tied
    assert ("lm_head.weight" not in stored(folder)) is tied
    assert_same_logits(loaded(folder), run.model)
    assert_same_logits(PeftModel.from_pretrained(loaded(base), run.export()), run.model)


def test_a_tie_that_only_the_config_claimed_is_in_neither_export(tmp_path, run_of):
    base = save_tiny_model(tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    run = run_of(base, also_train=["embeddings"])
    assert_same_logits(PeftModel.from_pretrained(loaded(base), run.export()), run.model)
    assert config_of(run.export(merge=True))["tie_word_embeddings"] is False


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_an_adapter_from_a_4bit_base_is_delivered_on_the_weights_that_it_was_trained_on(saved, run_of, arch):
    run = run_of(saved(arch), quantize="4bit")
    folder = run.export(merge=True)
    assert "quantization_config" not in config_of(folder)
    expected = run.model.train()(TOKENS).logits  # Evaluation may repack the weights.
    torch.testing.assert_close(logits(loaded(folder)), expected, atol=1e-4, rtol=0)


def test_the_card_of_such_an_adapter_loads_its_base_in_four_bits(saved, run_of, run_card):
    run = run_of(saved(hidden_size=64, head_dim=16), quantize="4bit")
    layer = run_card(run.export())["model"].get_base_model().model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.quant_type == "nf4"


def test_frozen_and_unknown_tensors_are_passed_on_bit_for_bit_in_the_bases_dtype(tmp_path, run_of):
    base = save_tiny_model(tmp_path / "base", "deepseek_v4", dtype=torch.bfloat16)
    before = {name: tensor.clone() for name, tensor in stored(base).items()} | {"mtp.0.weight": torch.rand(3)}
    store(base, before)
    run = run_of(base, method="full", freeze=["experts", "router"], settings={"compute.precision": "bf16"})
    after = stored(run.export())
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if re.search(r"ffn\.(experts|gate)\.|^mtp", name)}


def test_an_fp8_base_is_exported_in_bf16(tmp_path, run_of):
    base, name = save_tiny_model(tmp_path / "base"), "model.layers.0.mlp.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in stored(base).items()}
    store(base, tensors | {name: (4 * tensors[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor(0.25)})
    edit_json(base / "config.json", quantization_config={"quant_method": "fp8"})
    run = run_of(base, method="full", freeze=["up_proj"])
    folder = run.export()
    assert stored(folder)[name].dtype == torch.bfloat16
    assert_same_logits(loaded(folder, dtype=torch.float32), run.model)


def test_a_ternary_model_reloads_as_ternary_and_its_adapter_is_never_merged(saved, run_of):
    layer = loaded(run_of(saved("bitnet"), method="full").export()).model.layers[0].mlp.up_proj
    assert (type(layer), layer.online_quant) == (AutoBitLinear, True)
    run = run_of(saved("bitnet"))
    with pytest.raises(UserError, match="cannot be merged"):
        check_export(run.folder.read_spec().changed({"export.merge": True}))
    with pytest.raises(UserError, match="cannot be merged"):
        run.export(merge=True)


def test_the_stop_token_is_the_trained_one_whatever_the_base_said(tmp_path, run_of):
    base = save_tiny_model(tmp_path / "base", eos_token_id=77, use_cache=False)
    edit_json(base / "generation_config.json", eos_token_id=[77, 0], temperature=0.6, do_sample=False)
    run = run_of(base)
    for folder in (run.export(with_base=False), run.export(merge=True)):
        settings = GenerationConfig.from_pretrained(folder)
        assert settings.eos_token_id == [END_OF_TURN_ID, 0]
        settings.validate(strict=True)
    assert loaded(folder).generation_config.eos_token_id == [END_OF_TURN_ID, 0]
    assert (config_of(folder)["eos_token_id"], config_of(folder)["use_cache"]) == (END_OF_TURN_ID, True)


@pytest.mark.slow
def test_an_adapter_names_the_users_base_not_the_nodes_copy(saved, run_of, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    Location(saved()).copy_to(Location(f"{s3_bucket}/base"))
    run = run_of(f"{s3_bucket}/base")
    folder = run.export()
    shutil.rmtree(tmp_path / "cache")
    assert config_of(folder, "adapter_config.json")["base_model_name_or_path"] == f"{s3_bucket}/base"

    export_run(run.folder, 1, Location(f"{s3_bucket}/merged"), merge=True)
    assert_same_logits(built(f"{s3_bucket}/merged", method="full"), run.model)


@pytest.mark.parametrize("first", [{"method": "full"}, {"dora": True}, {"also_train": ["embeddings"]}])
@pytest.mark.parametrize("second", ["full", "lora"])
def test_any_run_is_the_next_runs_model(saved, run_of, first, second):
    earlier = run_of(saved(), **first)
    earlier.export()
    assert_same_logits(built(earlier.folder, method=second), earlier.model)
    later = run_of(earlier.folder, method=second)
    assert_same_logits(loaded(later.export()), later.model)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_users_own_module_is_exported_whole_and_trains_on(own, saved, run_of, method):
    run = run_of(own[0].model_copy(update={"tokenizer": str(saved())}), method=method)
    folder = run.export()
    module = own_model.build(config_of(folder))
    module.load_state_dict(load_file(folder / "model.safetensors"))
    assert_same_logits(module, run.model)
    assert_same_logits(built(base_model.pin(ModelSpec(path=str(run.folder)))), run.model)

    alone = shutil.copytree(folder, folder.parent.parent / "alone")
    with pytest.raises(UserError, match=f"set model.factory: {own_model.FACTORY}"):
        built(base_model.pin(ModelSpec(path=str(alone))))
    assert_same_logits(built(ModelSpec(path=str(alone), factory=own_model.FACTORY)), run.model)


def test_exporting_again_leaves_no_shard_of_the_earlier_export(saved, run_of):
    run = run_of(saved(), method="full")
    run.export()
    run.save(2)
    assert_same_logits(loaded(run.export(shard_bytes=50_000)), run.model)
