"""Loaded as its card shows, an export is the model that was measured."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.runs.confinement import Confinement
from mixtune.runs.summary import Metric, SourceSummary, Summary
from mixtune_data.store import load_plan, save_plan
from mixtune_trainers.export.template import default_system, with_default_system
from tests.support.models import CHATML, END_OF_TURN_ID, save_tiny_model, tiny_tokenizer
from tests.support.saved_models import built, edit_json, held_out_loss, logits, stored
from tests.trainers.export.conftest import card_commands, mixtune
from tests.trainers.families.conftest import published  # noqa: F401

HELLO = [{"role": "user", "content": "Hello"}]


def assert_same_logits(model, trained):
    torch.testing.assert_close(logits(model), logits(trained), atol=2e-5, rtol=0)


def change_plan(run, **changes):
    save_plan(load_plan(run.folder).model_copy(update=changes), run.folder)


@pytest.mark.parametrize("kind", ["adapter", "merged", "own"])
def test_the_cards_example_runs(saved, own, run_of, run_card, kind):
    run = run_of(own[0].model_copy(update={"tokenizer": str(saved())}) if kind == "own" else saved())
    source = SourceSummary(requested_share=0.45, realized_share=0.451, passes=1, skipped={}, eval_loss_after=1.25)
    summary = Summary(status="succeeded", stop_reason="steps", selected_step=1, sources={"a|b\x1b[2J": source})
    folder = run.export(merge=kind == "merged", summary=summary)
    card = (folder / "README.md").read_text()
    assert "| a\\|b\\x1b\\[2J | 45.0% | 45.1% | 1.00 | none held out | 1.2500 |" in card
    assert ("vllm serve" in card, "--format gguf" in card) == (kind != "own",) * 2
    assert not (folder / "base").exists()
    assert_same_logits(run_card(folder)["model"], run.model)


def test_the_cards_command_merges_an_adapter_that_vllm_cannot_take(saved, run_of, run_card, tmp_path, monkeypatch):
    run = run_of(saved(), dora=True)
    merge, serve, _ = card_commands(run.export())
    monkeypatch.chdir(tmp_path)
    mixtune(*(run.folder if word == "RUN" else word for word in merge[1:]))
    assert serve == ["vllm", "serve", "merged"]
    assert_same_logits(run_card(tmp_path / "merged")["model"], run.model)


def test_the_card_shows_a_preference_sources_objective_and_metrics(saved, run_of):
    run = run_of(saved())
    change_plan(run, sources=[load_plan(run.folder).sources[0].model_copy(update={"objective": "dpo"})])
    metrics = {
        "preference_accuracy": Metric(before=0.5, after=0.75, rows=8),
        "margin": Metric(before=0, after=1, rows=8),
    }
    source = SourceSummary(requested_share=1, realized_share=1, passes=1, skipped={}, metrics=metrics)
    summary = Summary(status="succeeded", stop_reason="steps", selected_step=1, sources={"client": source})
    card = (run.export(summary=summary) / "README.md").read_text()
    assert "client was trained by DPO" in card
    assert "| Preference accuracy | 8 | 50.0% | 75.0% | too few rows |\n| Margin | 8 | 0 | 1 |" in card


@pytest.mark.parametrize("options", [{"shard_bytes": 50_000}, {"with_base": False}])
def test_an_adapter_stops_at_the_end_of_its_turn_though_its_base_does_not(tmp_path, run_of, run_card, options):
    base = save_tiny_model(tmp_path / "base", eos_token_id=0)
    edit_json(base / "generation_config.json", eos_token_id=0)
    run = run_of(base)
    folder = run.export(**options)
    names = run_card(folder)
    model, inputs = names["model"], names["inputs"]
    assert_same_logits(model, run.model)
    answer = model.generate(**inputs, max_new_tokens=5, sequence_bias=[[[END_OF_TURN_ID], 100.0]])
    assert answer[0, inputs["input_ids"].shape[1] :].tolist() == [END_OF_TURN_ID]
    assert not list(folder.glob("model*")), "vLLM and llama.cpp would take the base for the tuned model"
    assert_same_logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder), run.model)
    assert_same_logits(built(run.folder), run.model)


@pytest.mark.parametrize(("place", "name"), [("files/file-1f/tiny", "file-1f"), ("jobs/job-2e/run/model", "job-2e")])
def test_an_adapter_on_the_services_copy_of_a_model_brings_its_base(
    saved, tmp_path, run_of, run_card, monkeypatch, place, name
):
    home = tmp_path / "service-home"
    run = run_of(shutil.copytree(saved(), home / place))
    with monkeypatch.context() as service:
        service.setenv(*Confinement((str(tmp_path), str(home / place)), (str(home),)).as_environment().popitem())
        folder = shutil.copytree(run.export(), tmp_path / "downloaded")
    shutil.rmtree(home)
    assert not [file for file in folder.rglob("*") if file.is_file() and b"service-home" in file.read_bytes()]
    assert f"This is {name} after step 1" in (folder / "README.md").read_text()
    assert_same_logits(AutoModelForCausalLM.from_pretrained(folder), run.model)
    assert_same_logits(built(folder), run.model)
    assert_same_logits(run_card(folder)["model"], run.model)


def test_the_trained_system_prompt_is_the_default_and_a_further_run_does_not_double_it(saved, run_of, run_card):
    first = run_of(saved())
    change_plan(first, system_prompt="Be brief.\n```python\nraise\n```")
    names = run_card(first.export())
    assert "    Be brief.\n    ```python\n" in (first.folder.model / "README.md").read_bytes().decode()
    assert names["tokenizer"].decode(names["inputs"]["input_ids"][0]).startswith("<|im_start|>system\nBe brief.\n")

    second = run_of(first.folder)
    assert "    Be brief." in (second.export() / "README.md").read_text()
    change_plan(second, system_prompt="Be kind.")
    tokenizer = AutoTokenizer.from_pretrained(second.export())
    assert "Be brief" not in tokenizer.chat_template
    asked = tokenizer.apply_chat_template(HELLO, tokenize=False)
    assert asked == "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"


NO_SYSTEM_ROLE = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
OWN_DEFAULT = "{% if messages[0]['role'] != 'system' %}You are Stock.{% endif %}" + CHATML
IN_PARTS = (
    " {% for message in messages %}[{% for part in message['content'] %}{{ part['text'] }}{% endfor %}]{% endfor %}"
)
PROMPT = 'Say "{{ 7*7 }}" %} \\n\\ \u00e9\U0001f6a2\n\tend #}'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (OWN_DEFAULT, "<|im_start|>system\nX<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"),
        (NO_SYSTEM_ROLE, "<|im_start|>user\nX\n\nHello<|im_end|>\n"),
        (IN_PARTS, "[X][Hello]"),
    ],
    ids=["own default", "no system role", "in parts"],
)
def test_any_template_takes_the_default_as_text_and_a_given_prompt_instead(template, expected):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = with_default_system(with_default_system(template, "Old", tokenizer), PROMPT, tokenizer)
    assert default_system(tokenizer.chat_template) == PROMPT

    def rendered(*messages):
        if template == IN_PARTS:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return tokenizer.apply_chat_template(list(messages), tokenize=False)

    assert rendered(*HELLO) == expected.replace("X", PROMPT)
    assert rendered({"role": "system", "content": "Mine"}, *HELLO) == expected.replace("X", "Mine")


@pytest.mark.parametrize("holdout", [3, 0], ids=["on rows", "on weights"])
@pytest.mark.parametrize(
    ("tune", "by", "dtype"),
    [({}, 1e-4, torch.float32), ({"method": "full"}, 1e-4, torch.float32), ({}, 0.1, torch.bfloat16)],
)
def test_whole_weights_are_saved_in_a_type_that_keeps_the_gain(saved, run_of, run_card, holdout, tune, by, dtype):
    base = saved(dtype=torch.bfloat16)
    run = run_of(base, by=by, settings={"sources.0.holdout": holdout}, **tune)
    folder = run.export(merge=True)
    model = run_card(folder)["model"]
    assert model.dtype == dtype
    assert ("held-out rows" in (folder / "README.md").read_text()) == bool(holdout)
    if not tune:
        assert stored(folder)["model.embed_tokens.weight"].dtype == torch.bfloat16
    if holdout:
        before, after = (held_out_loss(one.eval(), run.folder) for one in (built(base), run.model))
        assert held_out_loss(model.float(), run.folder) - before == pytest.approx(after - before, rel=0.03)


def test_full_tuning_in_bf16_is_delivered_as_the_bf16_copy_that_was_measured(saved, run_of):
    run = run_of(saved(dtype=torch.bfloat16), by=1e-4, method="full", settings={"compute.precision": "bf16"})
    folder = run.export()
    assert {tensor.dtype for tensor in stored(folder).values()} == {torch.bfloat16}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


def test_an_adapter_on_the_experts_of_an_mxfp4_base_loads_as_the_card_says(published, run_of, run_card):  # noqa: F811
    run = run_of(published("gpt-oss"), settings={"train.max_length": 512}, targets=["all-linear", "experts"])
    folder = run.export()
    assert "--enable-lora" not in (folder / "README.md").read_text()
    torch.testing.assert_close(logits(run_card(folder)["model"]).float(), logits(run.model), atol=0.1, rtol=0)
