"""Real runs of a tiny model: their work, their time limit, and the data that a sweep shares."""

import time

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from mixtune.errors import UserError
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_data.batches import local_batches
from mixtune_data.inspection import inspect_data
from mixtune_data.prepare import prepare
from mixtune_trainers.driver import clock, run
from mixtune_trainers.estimate.history import estimate_here
from mixtune_trainers.estimate.runs import inspect_runs
from mixtune_trainers.sizing.devices import local_devices
from mixtune_trainers.step.packing import pack_examples
from tests.support.local_run import LocalRun
from tests.support.runs import mixed_spec, write_rows
from tests.support.training import layout


@pytest.fixture
def spec(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("MIXTUNE_SPEEDS", str(tmp_path / "speeds"))
    return load_spec(mixed_spec(tmp_path, tiny_model), ["self_replay=false", "train.steps=6"])


def works(spec):
    return inspect_runs(spec, 0, lambda spec, samples: inspect_data(spec, samples, lambda _: None), None)[0].work


def test_the_flops_are_those_that_torch_counts_and_each_run_of_a_sweep_has_its_own(spec, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "text.jsonl", [{"text": f"{n} " + "river stone " * 60} for n in range(30)])
    source = {"path": str(rows), "holdout": 0, "overflow": "truncate"}
    plain = spec.changed({"sources": [source], "tune.method": "full", "train.max_length": 64})
    short, long = works(plain.changed({"sweep": {"train.steps": [2, 8]}}))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counted:
        model(ids := torch.ones(1, 64, dtype=torch.long), labels=ids).loss.backward()
    assert short.token_flops == pytest.approx(counted.get_total_flops() / 64, rel=0.15)  # Torch's has no causal mask.
    assert long.training_flops == pytest.approx(4 * short.training_flops, rel=0.01)


LONG = "river " * 60


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"system": LONG, "question": f"{n} stones"},
        lambda n: {"system": f"{n % 2} {LONG}", "question": f"{n} stones"},
        lambda n: {"question": f"{LONG} {n} stones"},
    ],
    ids=["a system prompt", "two of them", "an instruction"],
)
def test_what_rows_begin_with_counts_about_as_often_as_a_step_computes_it(spec, tmp_path, row):
    def estimated_and_packed(name, row):
        rows = write_rows(tmp_path / f"{name}.jsonl", [row(n) | {"answer": f"{n} stones sink."} for n in range(32)])
        settings = {"train.max_length": 1024, "train.batch_tokens": None, "train.batch_examples": 8}
        job = spec.changed({"sources": [{"path": str(rows), "holdout": 0}], **settings})
        plan = prepare(job, folder := RunFolder(Location(tmp_path / name)), lambda _: None)
        assert plan.begin_alike == (name == "alike")
        packs = (pack_examples(one.examples, torch.device("cpu"), trim=True) for one in local_batches(plan, folder))
        return np.array([works(job)[0].training_flops, sum(pack.input_ids.numel() for pack in packs)])

    unlike = estimated_and_packed("unlike", lambda n: {"question": f"{n} stones {LONG}"})
    estimated, packed = estimated_and_packed("alike", row) / unlike
    assert packed < 0.4
    assert packed / 1.6 < estimated < 1.6 * packed


def test_self_replay_costs_more_where_it_must_match_long_prompts(spec, tmp_path):
    def added(question):
        rows = [{"question": question.format(n), "answer": "OK"} for n in range(30)]
        sources = [{"path": str(write_rows(tmp_path / "rows.jsonl", rows))}]
        job = spec.changed({"sources": sources, "train.max_length": 512})
        (on,), (off,) = (works(job.changed({"self_replay": one})) for one in (True, False))
        return on.training_flops - off.training_flops

    assert added("{} " + LONG) > 1.5 * added("{} river") > 0
    assert added(LONG + "{}") == pytest.approx(added("{} river"), rel=0.2), "an instruction is not matched"


def test_max_hours_delivers_the_best_model_and_a_higher_one_goes_on_with_the_same_batches(spec, tmp_path):
    assert estimate_here(works(spec), local_devices("cpu")) is None
    whole = LocalRun(spec, tmp_path / "whole").train(layout())
    assert estimate_here(works(spec), local_devices("cpu")).earlier_runs == 1

    def late_after_step_two(trainer):
        now = time.time
        time.time = lambda: now() + 7200 * (trainer.state.step >= 2 and trainer.ranks.rank == 0)

    cut = LocalRun(spec.changed({"compute.max_hours": 1}), tmp_path / "cut")
    cut.train(layout(2), prepare=late_after_step_two, deliver=True)
    assert (cut.summary.status, cut.summary.stop_reason, cut.summary.selected_step) == ("succeeded", "max_hours", 2)
    assert cut.folder.report_file.exists()
    assert "compute.max_hours ended the run at step 2" in cut.events("status")[-1].reason
    assert cut.train(layout()).summary.steps == 2

    cut.given = spec.changed({"compute.max_hours": 100})
    assert cut.train(layout()).digests == whole.digests
    assert cut.summary.stop_reason == "steps"


def test_pauses_waits_and_the_gap_after_a_crash_do_not_count_towards_max_hours():
    told = [("preparing", 0), ("waiting", 10), ("starting", 500), ("running", 520), ("stopped", 600)]
    told += [("preparing", 5000), ("running", 5030), ("preparing", 9000)]
    reasons = {"preparing": clock.FIRST_WORDS}
    events = [StatusEvent(status=status, time=at, reason=reasons.get(status)) for status, at in told]
    assert clock.seconds_used(events, now=9005) == 145


def test_a_run_with_copied_data_trains_as_if_it_had_prepared_its_own(spec, tmp_path, monkeypatch):
    other = spec.changed({"seed": 7, "train.learning_rate": 1e-3, "train.steps": None})
    first = LocalRun(other.changed({"seed": 1, "train.learning_rate": 1e-4}), tmp_path / "first").train(stop_at=1)
    monkeypatch.setenv(SHARED_DATA_VARIABLE, str(tmp_path / "deleted"))
    alone = LocalRun(other, tmp_path / "alone").train(stop_at=3)
    monkeypatch.setenv(SHARED_DATA_VARIABLE, str(first.folder))
    monkeypatch.delattr(run, "prepare")
    sharing = LocalRun(other, tmp_path / "sharing").train(stop_at=3)
    assert (sharing.spec, sharing.plan.steps, sharing.digests) == (alone.spec, alone.plan.steps, alone.digests)
    assert [event.loss for event in sharing.steps] == [event.loss for event in alone.steps]


def test_train_refuses_a_sweep(spec, tmp_path):
    with pytest.raises(UserError, match="A sweep needs a service"):
        LocalRun(spec.changed({"sweep": {"seed": [1, 2]}}), tmp_path / "run").train()
