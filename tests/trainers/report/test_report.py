"""The report of a real run, whose names, prompts and rows try to be markup."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.runs.summary import Summary
from mixtune.spec import load_spec
from mixtune_data.survey.guards import CHAT_NOT_MEASURED
from mixtune_trainers.driver.summarise import summarise
from mixtune_trainers.export.export import export_run
from mixtune_trainers.report.report import Report
from tests.support.browser import chromium, open_page
from tests.support.local_run import LocalRun
from tests.support.own_model import FACTORY, save_own_model
from tests.support.training import layout
from tests.trainers.budget.conftest import knowing_model  # noqa: F401
from tests.trainers.budget.jobs import budget_spec

MARKUP = "</text></svg></title><img src=x onerror=alert(1)>{{7*7}}"


def deliver(run, selected=None, export=export_run):
    """What the driver does once the workers are done. Returns the summary and the warnings."""
    selected, warnings = selected or run.checkpointer.selected(run.spec.eval.select), []
    report = Report(run.folder, warnings.append, lambda: None)
    summary = summarise(Summary(status="succeeded", stop_reason="steps"), run.checkpointer.latest, selected, (1000, 0))
    summary = report.judge(summary, selected)
    run.folder.model.delete()
    export(run.folder, selected.step, run.folder.model, merge=False, summary=summary)
    return report.write(summary), warnings


def trained(spec, folder):
    return LocalRun(spec, folder).train(layout(), answers=True)


@pytest.fixture(scope="module")
def spec(tmp_path_factory, knowing_model):  # noqa: F811
    spec = load_spec(budget_spec(tmp_path_factory.mktemp("job"), knowing_model))
    return spec.changed(
        {
            "name": MARKUP,
            "sources.0.name": MARKUP,
            "eval.prompts": [MARKUP, "What is 3 + 3?", "a b " * 2000],
            "self_replay": False,
        }
    )


@pytest.fixture(scope="module")
def run(spec, tmp_path_factory):
    return trained(spec, tmp_path_factory.mktemp("a run"))


def test_chromium_shows_the_summarys_figures_offline_and_users_text_as_text(run, tmp_path):
    summary, warnings = deliver(run)
    assert warnings == []
    assert summary.forgetting_budget.held
    assert summary.verdict.endswith(CHAT_NOT_MEASURED)
    assert any(CHAT_NOT_MEASURED in problem.message for problem in run.plan.problems)
    assert "forgetting budget of 5% held" in (run.folder.model / "README.md").read_bytes().decode()
    assert run.folder.report_file.size() < 100_000

    with chromium() as browser:
        page, troubles = open_page(browser, run.folder.report_file.local.as_uri(), offline=True)
        assert page.title() == page.inner_text("h1") == MARKUP
        assert page.inner_text("#verdict") == summary.verdict
        assert page.locator("img, script, link, a").count() == 0
        general = summary.sources["general"]
        assert page.locator("#losses tr").nth(2).locator("td").all_inner_texts()[:5] == [
            *("general", "replay", "20"),
            *(f"{general.eval_loss_before:.4f}", f"{general.eval_loss_after:.4f}"),
        ]
        assert {"budget", f"step {summary.selected_step}, delivered"} <= set(
            page.locator("#trade text").all_text_contents()
        )
        assert "general, delivered" in page.locator("#mix text").all_text_contents()
        assert page.locator(".answer:not(.worst) .across .text").all_inner_texts() == [MARKUP, "What is 3 + 3?"]
        assert "too short for 1 of the prompts" in page.inner_text("#left-out")
        assert page.inner_text(".task h2") == f"Answers on {MARKUP}"
        assert page.locator(".scores td").all_inner_texts()[1] == "8"
        assert page.locator(".worst").count() == 5
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        settings = page.inner_text("#for-all-rows").split()
        assert troubles == []

    assert summary.sources[MARKUP].rows_never_trained == 8, "the held-out ones"
    everything = LocalRun(load_spec(str(run.folder.spec_file), settings), tmp_path).train(layout(), stop_at=1)
    assert everything.plan.sizes[MARKUP].examples == 60


def test_predictions_are_what_transformers_generates_from_the_base_and_the_export(run):
    deliver(run)
    rows = [json.loads(line) for line in run.folder.predictions_file.read_bytes().splitlines()]
    assert [row["source"] for row in rows] == [None] * 2 + [MARKUP] * 8
    assert all(row["prompt"].startswith("What is") and row["reference"].startswith("It is") for row in rows[2:])
    tokenizer = AutoTokenizer.from_pretrained(run.folder.model.local)
    chat = [{"role": "user", "content": rows[1]["prompt"]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for key, folder in (("base", run.spec.model.path), ("tuned", run.folder.model.local)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokens = model.generate(**inputs, max_new_tokens=128, do_sample=False, eos_token_id=run.plan.stop_token_ids)
        assert rows[1][key] == tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert rows[1]["base"] != rows[1]["tuned"]


def test_a_budget_is_claimed_only_if_both_sets_of_rows_are_inside_it(run):
    selected = run.checkpointer.selected("best")
    steering_over = selected.model_copy(update={"standing": (0.01, selected.score)})
    judging_over = selected.model_copy(update={"losses": {**selected.losses, "general": 50.0}})
    for state, words in ((steering_over, "no checkpoint was inside"), (judging_over, "missed on the rows that judge")):
        summary, _ = deliver(run, state)
        assert not summary.forgetting_budget.held
        assert words in summary.verdict
        assert "budget of 5% was missed" in summary.missed_budget


def test_a_failure_to_answer_or_to_write_is_a_warning(run):
    answers = run.folder.answers(0).read_bytes()
    run.folder.answers(0).delete()
    deliver(run)
    run.folder.answers(0).write_bytes(answers)
    assert "The answers are left out" in run.folder.report_file.read_bytes().decode()

    run.folder.report_file.delete()
    (run.folder.report_file / "in the way").write_bytes(b"")
    summary, warnings = deliver(run)
    run.folder.report_file.delete()
    assert [warning.split(" could not")[0] for warning in warnings] == ["report.html"]
    assert summary.verdict


def test_a_lora_run_with_nothing_held_out_claims_nothing(spec, tmp_path):
    client = spec.given()["sources"][0] | {"holdout": 0}
    changes = {"sources": [client], "mix": {}, "tune": {}, "train.steps": 2, "eval.prompts": "Hello"}
    run = trained(spec.changed(changes), tmp_path)
    summary, warnings = deliver(run)
    assert warnings == []
    assert (
        summary.verdict == "Learning was not measured, since no trained row was held out; forgetting was not measured."
    )
    assert summary.sources[MARKUP].rows_never_trained == 60 - sum(
        e.sources[MARKUP].examples for e in run.events("step")
    )
    assert json.loads(run.folder.predictions_file.read_bytes())["prompt"] == "Hello"


def test_a_users_own_module_answers_too(spec, tmp_path):
    save_own_model(tmp_path / "own.pt")
    model = {"factory": FACTORY, "weights": str(tmp_path / "own.pt"), "tokenizer": spec.model.path}
    model |= {"weights_key": "model_state", "config_key": "model_config"}
    run = trained(spec.changed({"model": model, "mix": {}, "train.steps": 2, "eval.prompts": []}), tmp_path / "run")
    _, warnings = deliver(run)
    assert warnings == []
    rows = [json.loads(line) for line in run.folder.predictions_file.read_bytes().splitlines()]
    assert len(rows) == 8
    assert any(row["base"] != row["tuned"] for row in rows)
