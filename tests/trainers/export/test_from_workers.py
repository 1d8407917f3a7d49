"""Loading on real DeepSpeed ranks, and exporting what they saved."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.spec import ModelSpec, parse_spec
from mixtune_trainers.export.export import export_run
from tests.support import training
from tests.support.local_run import LocalRun
from tests.support.models import save_tiny_model
from tests.support.runs import write_rows
from tests.support.saved_models import built, held_out_loss, store, stored


def test_a_partitioned_mixture_starts_with_the_loss_of_a_whole_one_unless_a_tensor_is_missing(tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen3_moe")
    spec, batch = training.job(base, tune={"method": "full"}), training.examples((9, 4), (20, 9), (5, 2), (12, 11))

    def first_loss(layout):
        return training.train(spec, layout, [batch], tmp_path / "step", each=1).losses(layout)[0]

    assert first_loss(training.layout(3, zero_stage=3)) == pytest.approx(first_loss(training.layout()), rel=1e-6)
    store(base, {name: t.clone() for name, t in stored(base).items() if "1.mlp.experts.2.up_proj" not in name})
    with pytest.raises(UserError, match="one is missing"):
        first_loss(training.layout(2, zero_stage=3))


def trained(tmp_path, model, tune, layout):
    """The run, and the held-out loss that it reported last."""
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n} + 1?", "answer": f"{n + 1}"} for n in range(12)])
    sources = [{"name": "client", "path": str(rows), "holdout": 4}]
    train = {"steps": 2, "batch_examples": 4, "learning_rate": 1e-2, "warmup": 0, "schedule": "constant"}
    run = LocalRun(parse_spec({"model": model, "sources": sources, "tune": tune, "train": train}), tmp_path / "run")
    before, *_, after = (event.sources["client"].loss for event in run.train(layout).events("eval"))
    assert after < before - 0.1
    export_run(run.folder, 2, run.folder.model, merge=False)
    return run.folder, after


@pytest.mark.parametrize(
    ("arch", "tune", "zero_stage"),
    [
        ("llama", {}, 3),
        pytest.param("gpt2", {"dora": True, "also_train": ["embeddings"]}, 3, marks=pytest.mark.slow),
        pytest.param("gemma3", {"method": "full"}, 3, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"method": "full", "freeze": ["router"]}, 2, marks=pytest.mark.slow),
    ],
)
def test_the_export_has_the_held_out_loss_that_the_workers_reported(saved, tmp_path, arch, tune, zero_stage):
    folder, loss = trained(tmp_path, str(saved(arch)), tune, training.layout(2, zero_stage))
    assert held_out_loss(AutoModelForCausalLM.from_pretrained(folder.model.local), folder) == pytest.approx(loss, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dora", [False, True])
def test_qlora_trains_an_adapter_that_peft_loads_on_a_4bit_base(saved, tmp_path, dora):
    from transformers import BitsAndBytesConfig

    folder, loss = trained(tmp_path, str(saved()), {"quantize": "4bit", "dora": dora}, training.layout(2, 2))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(saved(), quantization_config=nf4, device_map="cpu")
    model = PeftModel.from_pretrained(base, folder.model.local).train()  # Evaluation may repack the weights.
    assert held_out_loss(model, folder) == pytest.approx(loss, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "precision", "zero_stage"), [("lora", "fp32", 3), ("full", "fp16", 1)])
def test_a_users_own_module_trains_and_exports(own, saved, tmp_path, method, precision, zero_stage):
    model = own[0].model_dump() | {"tokenizer": str(saved())}
    folder, loss = trained(tmp_path, model, {"method": method}, training.layout(2, zero_stage, precision=precision))
    exported = built(base_model.pin(ModelSpec(path=str(folder))), method="full")
    assert {tensor.dtype for tensor in stored(folder.model.local).values()} == {torch.float32}
    assert held_out_loss(exported, folder) == pytest.approx(loss, 1e-5 if precision == "fp32" else 2e-3)


@pytest.mark.parametrize(
    ("tied", "tune"), [(True, {}), (False, {}), pytest.param(True, {"method": "full"}, marks=pytest.mark.slow)]
)
def test_new_tokens_train_under_zero_3_and_go_on_in_another_layout(saved, tmp_path, tied, tune):
    tokens = [f"<|code {n}|>" for n in range(4)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": tokens[n % 4]} for n in range(12)])
    model = {"path": str(saved(tie_word_embeddings=tied)), "new_tokens": tokens}
    sources = [{"name": "client", "path": str(rows), "holdout": 4}]
    train = {"steps": 3, "batch_examples": 4, "learning_rate": 1e-2, "warmup": 0, "schedule": "constant"}
    run = LocalRun(parse_spec({"model": model, "sources": sources, "tune": tune, "train": train}), tmp_path / "run")
    run.train(training.layout(2, 3), stop_at=2).train(training.layout())
    export_run(run.folder, 3, run.folder.merged, merge=True)
    merged = AutoModelForCausalLM.from_pretrained(run.folder.merged.local)
    assert held_out_loss(merged, run.folder) == pytest.approx(run.events("eval")[-1].sources["client"].loss, 1e-5)
    start = built(run.spec.model, method="full")
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, layer)().weight != getattr(start, layer)().weight).any(dim=1)
        assert moved[-4:].all()
        assert moved[:-4].any() == bool(tune)
