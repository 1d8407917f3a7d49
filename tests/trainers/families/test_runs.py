"""Each family from its published files to an export in plain transformers. The docs' table is made from this."""

from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from mixtune.spec import parse_spec
from mixtune_trainers.export.export import export_run
from mixtune_trainers.models.build import build_model
from mixtune_trainers.models.structure import stacked_experts
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.shortcuts import Shortcut
from tests.support import training
from tests.support.families import FAMILIES, auto_class, family_model
from tests.support.local_run import LocalRun
from tests.support.runs import write_rows
from tests.support.saved_models import held_out_loss

PAGE = Path(__file__).parents[3] / "docs/families.md"
TOKENS = torch.arange(10, 34)[None]


def conversations():
    for n in range(8):
        turns = {"system": "Be brief.", "user": f"What is {n * 13} + 1?", "assistant": f"It is {n * 13 + 1}."}
        yield {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def run_on(base, tune, folder):
    sources = [{"name": "client", "path": str(write_rows(folder / "rows.jsonl", conversations())), "holdout": 2}]
    train = {"steps": 2, "batch_examples": 3, "learning_rate": 1e-2, "warmup": 0, "schedule": "constant"}
    settings = {
        "sources": sources,
        "tune": tune,
        "train": train,
        "self_replay": False,
        "compute": {"precision": "fp32"},
    }
    return LocalRun(parse_spec({"model": str(base), **settings}), folder / "run")


def as_trained(run):
    model = build_model(run.spec.model, run.spec.tune, dtype=torch.float32, device="cpu", seed=0)
    model.load_state_dict(run.weights(), strict=False)
    return build_step(model, dtype=torch.float32).eval()


def loaded(name, folder):
    return auto_class(name).from_pretrained(folder.local, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_resumes_exports_and_reloads(published, tmp_path, name):
    experts = bool(stacked_experts(family_model(name)))
    run = run_on(published(name), {"targets": ["all-linear", *["experts"] * experts]}, tmp_path)
    run.train(training.layout(), stop_at=1).train(training.layout(zero_stage=3, activation_checkpointing=True))
    before, *_, after = (event.sources["client"].loss for event in run.events("eval"))
    assert after < before - 0.1

    step = as_trained(run)
    for place, merge in ((run.folder.model, False), (run.folder.merged, True)):
        export_run(run.folder, 2, place, merge=merge)
        model = loaded(name, place)
        error = 1e-2 if merge and name == "gpt-oss" else 1e-4  # Its merged experts are rounded to bf16.
        torch.testing.assert_close(model(TOKENS).logits, step.model(input_ids=TOKENS).logits, atol=error, rtol=0)
        assert held_out_loss(model, run.folder) == pytest.approx(after, abs=error)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder.merged.local)
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(FAMILIES[name].tokens[2])
    if tower := bool(FAMILIES[name].whole):
        assert_whole_again(model, published(name), run.folder.merged.local, name)

    fused = [
        word for word, one in {"MLP": Shortcut.MLP, "attention": Shortcut.SELF_ATTENTION}.items() if uses(step, one)
    ]
    cells = [Shortcut.PACKING in step.shortcuts, experts, tower]
    row = [name, f"`{model.config.model_type}`", *("yes" if cell else "no" for cell in cells), ", ".join(fused) or "no"]
    assert f"| {' | '.join(row)} |" in PAGE.read_text()


def uses(step, shortcut):
    function = {Shortcut.MLP: "mlp_forward", Shortcut.SELF_ATTENTION: "_attention_forward"}[shortcut]
    return any(getattr(module.forward, "func", print).__name__ == function for module in step.modules())


def assert_whole_again(model, base, export, name):
    original = family_model(name)
    text = {*original.get_decoder().parameters(), *original.lm_head.parameters()}
    tower = {key: value for key, value in original.named_parameters() if value not in text}
    assert tower
    torch.testing.assert_close({key: model.get_parameter(key) for key in tower}, tower, atol=0, rtol=0)
    assert (export / "preprocessor_config.json").read_bytes() == (base / "preprocessor_config.json").read_bytes()
    if name == "Gemma 3":  # The others' processors need torchvision.
        processor = transformers.AutoProcessor.from_pretrained(export)
        turn = {"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (20, 20), "red")}]}
        inputs = processor.apply_chat_template([turn], tokenize=True, return_dict=True, return_tensors="pt")
        assert not torch.equal(model(**inputs).logits, model(inputs["input_ids"]).logits)


@pytest.mark.slow
def test_four_bit_experts_with_adapters_train_divided_and_merge_into_what_was_trained(published, tmp_path):
    run = run_on(published("gpt-oss"), {"targets": ["all-linear", "experts"], "quantize": "4bit"}, tmp_path)
    run.train(training.layout(2, 3))
    export_run(run.folder, 2, run.folder.merged, merge=True)
    reported = run.events("eval")[-1].sources["client"].loss
    assert held_out_loss(loaded("gpt-oss", run.folder.merged), run.folder) == pytest.approx(reported, abs=5e-3)
