"""Whole runs that learn labels, on a test file that is sorted by label."""

import json
import os
import random
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mixtune.cli.outcome import print_outcome
from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune.spec.metrics import JUDGE_KEY_VARIABLE
from mixtune_trainers.driver.code import install_sources
from mixtune_trainers.driver.metric_checks import metric_code
from mixtune_trainers.metrics import own
from mixtune_trainers.metrics.figure import Case
from tests.support.browser import chromium, open_page
from tests.support.local_run import LocalRun
from tests.support.runs import write_rows
from tests.support.training import layout
from tests.trainers.metrics.judge_server import judge_server

LABELS = {"a": "ant", "b": "bee", "c": "cat", "d": "dog"}


def rows(count, seed):
    chance = random.Random(seed)
    asked = sorted((chance.choice("abcd"), "".join(chance.choices("0123456789", k=7))) for _ in range(count))
    return [{"question": f"{noise} {letter * 3}", "answer": LABELS[letter]} for letter, noise in asked]


@pytest.fixture(scope="module")
def spec(tmp_path_factory, tiny_model):
    folder, tests = tmp_path_factory.mktemp("labels"), rows(120, seed=1)
    tests[0]["answer"] = "dog"
    client = {"name": "client", "path": str(write_rows(folder / "train.jsonl", rows(400, seed=0)))}
    client |= {"eval_path": str(write_rows(folder / "test.jsonl", tests)), "metrics": ["accuracy", "macro_f1"]}
    return parse_spec(
        {
            "model": str(tiny_model),
            "sources": [client],
            "tune": {"method": "full"},
            "train": {"steps": 60, "batch_examples": 16, "learning_rate": 1e-2},
            "eval": {"select": "client/accuracy", "every": 15},
            "compute": {"precision": "fp32"},
        }
    )


@pytest.fixture(scope="module")
def run(spec, tmp_path_factory):
    return LocalRun(spec, tmp_path_factory.mktemp("run")).train(layout(), deliver=True)


def predictions(run):
    return [json.loads(line) for line in run.folder.predictions_file.read_bytes().splitlines()]


def accuracies(run):
    return {event.step: event.sources["client"].metrics["accuracy"] for event in run.events("eval")}


def warnings(run):
    return " ".join(event.message for event in run.events("notice") if event.level == "warning")


def test_all_rows_are_scored_as_transformers_answers_them_and_the_metric_picks_the_step(run):
    found, accuracy = predictions(run), run.summary.sources["client"].metrics["accuracy"]
    assert (len(found), accuracy.rows, accuracy.sampled_from, accuracy.before) == (120, 120, None, 0)
    assert accuracy.after == sum(row["tuned"] == row["reference"] for row in found) / 120 > 0.9
    assert accuracy.interval[0] < accuracy.after <= accuracy.interval[1]
    assert run.summary.exact_match.after == accuracy.after
    assert run.summary.verdict.startswith(f"On client, accuracy rose from 0.0% to {accuracy.after:.1%}, over all 120 ")
    assert accuracies(run)[run.summary.selected_step] == max(accuracies(run).values())
    assert {event.sources["client"].answered_rows for event in run.events("eval")} == {64}
    assert {row["reference"] for row in found[:16]} == set(LABELS.values())

    tokenizer = AutoTokenizer.from_pretrained(run.folder.model.local)
    for key, folder in (("base", run.spec.model.path), ("tuned", run.folder.model.local)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for row in found[:4]:
            chat = [{"role": "user", "content": row["prompt"]}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            settings = {"max_new_tokens": row["max_new_tokens"], "eos_token_id": run.plan.stop_token_ids}
            tokens = model.generate(**inputs, do_sample=False, **settings)[0, inputs["input_ids"].shape[1] :]
            assert row[key] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_the_report_the_card_and_the_terminal_lead_with_the_metric_and_name_the_wrong_label(run, capsys):
    accuracy = f"{run.summary.sources['client'].metrics['accuracy'].after:.1%}"
    assert f"| Accuracy | 120 | 0.0% | {accuracy} |" in (run.folder.model / "README.md").read_bytes().decode()
    print_outcome(run.summary)
    assert f"client Accuracy 120 0.0% {accuracy}" in " ".join(capsys.readouterr().err.split())
    with chromium() as browser:
        page, troubles = open_page(browser, run.folder.report_file.local.as_uri(), offline=True)

        def first_row(table):
            return page.locator(f"{table} tr").nth(1).locator("td").all_inner_texts()

        assert first_row(".scores")[:4] == ["Accuracy", "120", "0.0%", accuracy]
        assert first_row(".confusions")[:3] == ["dog", "ant", "1"]
        assert first_row(".matrix")[0] == "ant"
        assert first_row(".suspects")[3].endswith("test.jsonl:1")
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        assert troubles == []


def test_a_run_that_is_killed_in_training_and_in_its_last_answers_delivers_the_same(spec, run, tmp_path):
    """It also loses the base model's answers, which a run from an older version never had."""

    def kill_twice(trainer):
        def dying(name, method, when):
            def call(*args, **options):
                if when(*args) and not (tmp_path / name).exists():
                    (tmp_path / name).touch()
                    trainer.saver.finish()
                    trainer.assignment.folder.answers(0).delete()
                    trainer.messenger.channel.flush()
                    os._exit(1)
                return method(*args, **options)

            return call

        trainer._step = dying("training", trainer._step, lambda batch, _: batch.info.step == 38)
        trainer.answering.answer_all = dying("answers", trainer.answering.answer_all, lambda step: step > 0)

    again = LocalRun(spec, tmp_path / "run").train(layout(), prepare=kill_twice, deliver=True)
    assert [event.step for event in again.events("status") if event.status == "running"] == [0, 30, 60]
    assert (again.summary.selected_step, accuracies(again)) == (run.summary.selected_step, accuracies(run))
    assert predictions(again) == predictions(run)
    assert (again.folder.model / "model.safetensors").read_bytes() == (
        run.folder.model / "model.safetensors"
    ).read_bytes()


def test_under_zero_3_an_earlier_step_answers_and_a_users_function_drives_patience(spec, tmp_path, monkeypatch):
    """The function likes long answers, which training unlearns."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "liking.py").write_text("def length(answer):\n    return len(answer)\n")
    changes = {"sources.0.metrics": ["liking.py:length"], "eval.select": "client/length", "eval.patience": 3}
    changes |= {"eval.every": 2, "eval.rows": 9, "eval.max_new_tokens": 5}
    alone, sharded = (
        LocalRun(spec.changed(changes), tmp_path / name).train(given, deliver=True)
        for name, given in (("alone", layout()), ("sharded", layout(2, 3)))
    )
    del sys.modules["liking"]
    summary, lengths = sharded.summary, {e.step: e.sources["client"].metrics["length"] for e in sharded.events("eval")}
    assert summary.stop_reason == "patience"
    assert summary.selected_step < summary.steps
    length = summary.sources["client"].metrics["length"]
    assert (length.before, length.after) == (lengths[0], lengths[summary.selected_step])
    assert "over 9 of 120 held-out rows" in summary.verdict
    assert predictions(sharded) == predictions(alone)
    assert len([event for event in sharded.events("status") if event.status == "running"]) == 1


def test_the_judge_compares_the_two_models_and_its_key_is_stored_nowhere(spec, tmp_path, monkeypatch):
    monkeypatch.setenv(JUDGE_KEY_VARIABLE, "made-up-key")
    with judge_server() as (url, requests):
        evaluation = {"judge": {"url": url, "model": "wise", "rows": 6}, "rows": 10, "max_new_tokens": 8}
        changes = {"sources.0.metrics": ["judge"], "eval": evaluation, "train.steps": 8}
        run = LocalRun(spec.changed(changes), tmp_path).train(layout(), deliver=True)
    judged = run.summary.sources["client"].metrics["judge"]
    scores = [row["scores"]["judge"][1] for row in predictions(run)[:6]]
    assert (judged.before, judged.after, judged.rows, judged.sampled_from) == (0.5, sum(scores) / 6, 6, 120)
    assert len(requests) == 2 + 12, "a trial, and both orders"
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"made-up-key" in file.read_bytes()]


def test_a_model_that_cannot_generate_is_still_trained_and_a_large_test_file_is_sampled(spec, tmp_path):
    def cannot(trainer):
        trainer.engine.generate = lambda *args: 1 / 0

    large = write_rows(tmp_path / "large.jsonl", rows(1500, seed=2))
    changes = {"eval": {}, "train.steps": 2, "sources.0.eval_path": str(large)}
    run = LocalRun(spec.changed(changes), tmp_path / "run").train(layout(), prepare=cannot, deliver=True)
    assert "no answers and no metrics of them. Generating answers failed with ZeroDivisionError" in warnings(run)
    client = run.summary.sources["client"]
    assert (run.summary.status, client.metrics) == ("succeeded", {})
    assert 32 <= client.eval_rows < 1400 < client.eval_sampled_from


def test_a_users_function_reaches_a_node_that_lacks_its_files(spec, tmp_path, monkeypatch):
    before, place = [*sys.path], tmp_path / "checks"
    place.mkdir()
    (place / "weighing.py").write_text("from scales import FACTOR\ndef weight(answer): return FACTOR * len(answer)\n")
    (place / "scales.py").write_text("FACTOR = 3\n")
    monkeypatch.setattr(sys, "path", [*before, str(tmp_path)])
    code = metric_code(spec.changed({"sources.0.metrics": "checks/weighing.py:weight", "eval": {}}))
    shutil.rmtree(place)
    sys.path[:] = before
    del sys.modules["weighing"], sys.modules["scales"]
    install_sources(code)
    assert own.load("checks/weighing.py:weight", sent=True)(Case("", "", "ab")) == 6
    del sys.modules["weighing"], sys.modules["scales"]


def test_what_cannot_select_is_refused_before_training(spec, tmp_path):
    with pytest.raises(UserError, match="what can select on client is accuracy, macro_f1"):
        LocalRun(spec.changed({"eval.select": "client/no_label"}), tmp_path).train(layout())
    for changes, words in {
        ("eval.select", "other/accuracy"): "is no source",
        ("eval.select", "accuracy"): "such as client/accuracy",
        ("sources.0.metrics", "judge"): "eval.judge is missing",
    }.items():
        with pytest.raises(UserError, match=words):
            spec.changed(dict([changes]))
