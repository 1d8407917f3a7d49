"""Preference data from its file to the report, beside other sources."""

import json
import math
import random

import pytest
import torch

from mixtune.errors import RunError
from mixtune.spec import parse_spec
from mixtune_trainers.training import stored_reference
from tests.data.jobs import documents, questions, source, words
from tests.support.local_run import LocalRun
from tests.support.models import save_tiny_model
from tests.support.training import layout


def pairs(count=40, rejected_words=3):
    chance = random.Random(0)
    return [
        {
            "prompt": f"{n} {words(chance, 6)}?",
            "chosen": f"Yes, {words(chance, 3)}",
            "rejected": f"No, {words(chance, rejected_words)}",
        }
        for n in range(count)
    ]


def marked():
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if n % 3 else "chosen"], "label": not n % 3}
        for n, row in enumerate(pairs(60))
    ]


def run_of(folder, model, *sources, train=(), **sections):
    train = {"steps": 6, "batch_examples": 8, "learning_rate": 2e-3, **dict(train)}
    spec = {"model": str(model), "sources": sources, "train": train, "compute": {"precision": "fp32"}} | sections
    return LocalRun(parse_spec(spec), folder)


def losses(run):
    return [event.loss for event in run.steps]


@pytest.mark.parametrize(("objective", "rows", "first_loss"), [("dpo", pairs(), math.log(2)), ("kto", marked(), None)])
def test_a_preference_is_learned_and_reported(tmp_path, objective, rows, first_loss):
    model = save_tiny_model(tmp_path / "base", attention_dropout=0.2)
    run = run_of(tmp_path / "run", model, source(tmp_path, rows, holdout=12)).train(deliver=True)
    first, *_, last = (event.sources["rows"].metrics for event in run.events("eval"))
    assert (first["preference_accuracy"], first["margin"]) == (0.5, 0)
    assert run.steps[0].sources["rows"].metrics["margin"] == pytest.approx(0, abs=1e-5), "dropout is off"
    assert first_loss is None or run.steps[0].loss == pytest.approx(first_loss, abs=1e-5)
    assert last["margin"] > 0
    assert run.steps[0].sources["rows"].objective == objective

    accuracy = run.summary.sources["rows"].metrics["preference_accuracy"]
    assert (accuracy.before, accuracy.rows) == (0.5, 12)
    assert accuracy.after > 0.8
    assert run.summary.verdict.startswith(f"On rows the model moved the preferred way on {accuracy.after:.0%} of 12")
    assert not [event for event in run.events("notice") if "could not be made" in event.message]
    predictions = [json.loads(line) for line in run.folder.predictions_file.read_bytes().splitlines()]
    assert {row["reference"][:4] for row in predictions if row["reference"]} == {"Yes,"}
    assert {row["rejected"][:3] for row in predictions if row["rejected"]} == {"No,"}
    assert "<b>Rejected:</b> No," in run.folder.report_file.read_bytes().decode()


def test_the_report_says_when_length_explains_the_preference_and_the_chosen_answers_fall(tmp_path, tiny_model):
    rows = [row | {"rejected": f"{row['chosen']} {row['rejected']}"} for row in pairs(rejected_words=12)]
    run = run_of(tmp_path / "run", tiny_model, source(tmp_path, rows, holdout=12), train={"learning_rate": 2e-2})
    notices = " ".join(event.message for event in run.train(deliver=True).events("notice"))
    for sentence in ("taking the shorter answer is right on 100%", "less likely a token"):
        assert sentence in notices
        assert sentence in run.summary.verdict


@pytest.mark.parametrize(("method", "beside"), [("lora", "adapter"), ("full", "copy")])
def test_scores_stored_ahead_give_the_run_of_a_reference_beside_it(tmp_path, tiny_model, monkeypatch, method, beside):
    monkeypatch.setattr(stored_reference, "PART_EXAMPLES", 7)
    settings = source(tmp_path, pairs(20), holdout=4)
    ahead = run_of(tmp_path / "ahead", tiny_model, settings, tune={"method": method}).train(stop_at=3).train()
    assert ahead.checkpointer.latest.reference == "stored"
    monkeypatch.setattr("mixtune_trainers.driver.run.reference_for", lambda plan: beside)
    live = run_of(tmp_path / "live", tiny_model, settings, tune={"method": method}).train()
    assert losses(ahead) == pytest.approx(losses(live), abs=1e-4)
    assert losses(ahead)[-1] < 0.6

    ahead.given = ahead.given.changed({"train.steps": 9})
    (ahead.folder.location / "reference").delete()
    with pytest.raises(RunError, match="no reference score"):
        ahead.train()


def test_preferences_mix_with_chats_and_replay_under_a_budget_and_resume_on_other_workers(tmp_path, tiny_model):
    sources = [
        source(tmp_path, pairs(), "pairs", weight=0.3, holdout=4),
        source(tmp_path, marked(), "marked", weight=0.2, holdout=4),
        source(tmp_path, questions(30), "chats", weight=0.2, holdout=4),
        source(tmp_path, documents(60, length=(4, 8)), "general", weight=0.3, replay=True, holdout=16),
    ]
    settings = {"mix": {"forgetting_budget": 0.001}, "eval": {"every": 6}, "train": {"batch_examples": 12}}
    whole = run_of(tmp_path / "whole", tiny_model, *sources, **settings).train()
    moved = run_of(tmp_path / "moved", tiny_model, *sources, **settings).train(stop_at=4).train(layout(2, 2))
    assert set(whole.steps[0].sources) == {"pairs", "marked", "chats", "general"}
    assert whole.steps[-1].sources["general"].weight != 0.3
    assert moved.digests == whole.digests
    assert losses(moved) == pytest.approx(losses(whole), abs=1e-4)
    torch.testing.assert_close(moved.weights(), whole.weights(), atol=1e-4, rtol=0)


def test_preference_data_gets_a_lower_rate_and_a_copy_where_adapters_are_not_all_that_trains(tmp_path, tiny_model):
    train, tune = {"steps": 1, "learning_rate": None}, {"also_train": "embeddings"}
    run = run_of(tmp_path / "run", tiny_model, source(tmp_path, pairs()), train=train, tune=tune).train()
    assert (run.spec.train.learning_rate, run.checkpointer.latest.reference) == (2e-5, "copy")
