"""Runs whose workers run out of memory, and runs that stall in each of their phases."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from mixtune.errors import RunError
from mixtune.spec import load_spec
from mixtune_trainers.driver import watchdog
from mixtune_trainers.phases import ProgressMeter, RunPhase
from mixtune_trainers.training.messenger import Messenger
from tests.support.local_run import ForkedLauncher, LocalRun
from tests.support.runs import mixed_spec, write_rows
from tests.support.training import layout


@pytest.fixture
def start(tmp_path, tiny_model):
    def starter(name="run", **sections):
        sections = {"train": {"steps": 4}, "compute": {"max_restarts": 0}} | sections
        return LocalRun(load_spec(mixed_spec(tmp_path, tiny_model, **sections)), tmp_path / name)

    return starter


def reasons(run, status):
    return [event.reason for event in run.events("status") if event.status == status]


def test_out_of_memory_goes_on_with_smaller_micro_batches_and_skips_no_batch(start):
    def greedy(trainer):
        train_step = trainer.engine.train_step

        def step(number, micro_batches, *rest):
            if number > 3 and max(sum(example.tokens for example in batch) for batch in micro_batches) > 300:
                torch.empty(2**60, dtype=torch.uint8)
            return train_step(number, micro_batches, *rest)

        trainer.engine.train_step = step

    settings = {"checkpoints": {"every": 2}, "compute": {"max_restarts": 0, "micro_batch_tokens": 1000}}
    run = start(**settings).train(prepare=greedy)
    assert reasons(run, "restarting") == ["Worker 0 ran out of memory."]
    assert run.spec.compute.micro_batch_tokens <= 300
    assert run.digests == start("alone").train().digests


def hang(*args, **kwargs):
    threading.Event().wait()


def impatient_in(phase, monkeypatch):
    """Only this phase gets a short limit, so that a slow machine stalls no other."""
    monkeypatch.setenv("MIXTUNE_STALL_SECONDS", "0.2")
    monkeypatch.setattr(RunPhase, "limit", property(lambda own: 1.0 if own is phase else 300.0))


STALLS = {
    RunPhase.FINDING: "mixtune.runs.base_model.pin",
    RunPhase.CONNECTING: "tests.support.local_run.ForkedLauncher.connect",
    RunPhase.CHECKING: "mixtune_trainers.models.build.skeleton",
    RunPhase.READING: "mixtune_trainers.driver.run.prepare",
    RunPhase.VERIFYING: "mixtune_trainers.driver.checkpointer.Checkpointer.resume_point",
    RunPhase.QUEUEING: "tests.support.local_run.ForkedLauncher.wait",
    RunPhase.SIZING: "tests.support.local_run.ForkedLauncher.devices",
    RunPhase.LAUNCHING: "mixtune_trainers.training.messenger.Messenger.__enter__",
    RunPhase.LOADING: "mixtune_trainers.engine.engine.build_model",
    RunPhase.RESTORING: "mixtune_trainers.engine.engine.Engine.restore",
    RunPhase.FIRST_STEP: "mixtune_trainers.training.trainer.local_batches",
    RunPhase.TRAINING: "mixtune_trainers.training.saver.write_shard",
    RunPhase.EXPORTING: "mixtune_trainers.driver.deliver.export_run",
}


@pytest.mark.parametrize("phase", STALLS, ids=lambda phase: phase.name)
def test_a_phase_that_stalls_is_named_and_ended(start, monkeypatch, phase):
    run = start(train={"steps": 2})
    if phase is RunPhase.RESTORING:
        run.train(stop_at=1)
    impatient_in(phase, monkeypatch)
    monkeypatch.setattr(STALLS[phase], hang)
    with pytest.raises(RunError, match=f"hung while {phase.doing}") as failure:
        run.train(deliver=True)
    assert phase.cause in str(failure.value)
    if phase is not RunPhase.FINDING:  # The folder is not ours yet.
        assert reasons(run, "failed") == [str(failure.value)]


def test_a_file_that_never_gets_its_rows_is_named(start, tmp_path, monkeypatch):
    run = start()
    rows = write_rows(tmp_path / "growing.jsonl", [{"text": "One row."}])
    run.given = run.given.changed({"sources.0.path": str(rows), "sources.0.wait_for_rows": 5})
    impatient_in(RunPhase.AWAITING_ROWS, monkeypatch)
    with pytest.raises(RunError, match="hung while waiting for rows"):
        run.train()


def test_the_worker_that_is_behind_names_the_phase_and_a_restart_goes_on(start, tmp_path, monkeypatch):
    enter = Messenger.enter

    def stall_once(messenger, phase):
        if phase is RunPhase.LOADING and dist.get_rank() and not (tmp_path / "stalled").exists():
            (tmp_path / "stalled").touch()
            enter(messenger, RunPhase.JOINING)
            hang()
        enter(messenger, phase)

    impatient_in(RunPhase.JOINING, monkeypatch)
    monkeypatch.setattr(Messenger, "enter", stall_once)
    run = start(compute={"max_restarts": 1}).train(layout(2))
    [reason] = reasons(run, "restarting")
    assert "hung while connecting the workers" in reason
    assert "loading the model." in reasons(run, "starting")
    assert run.summary.status == "succeeded"


def test_a_long_phase_says_that_it_is_alive(start, monkeypatch):
    run = start()

    def wait(launcher, on_wait):
        on_wait("None is free.")
        while len(reasons(run, "waiting")) < 2:
            time.sleep(0.1)
        raise RunError("Enough.")

    impatient_in(None, monkeypatch)
    monkeypatch.setattr(watchdog, "_ALIVE_SECONDS", 0)
    monkeypatch.setattr(ForkedLauncher, "wait", wait)
    with pytest.raises(RunError, match="Enough"):
        run.train()
    assert reasons(run, "waiting")[-1].startswith("still waiting for workers")


def test_a_download_is_progress_and_sleep_is_not(tmp_path):
    meter = ProgressMeter()
    (tmp_path / "weights").write_bytes(os.urandom(2 << 20))
    assert meter.has_progressed()
    time.sleep(0.05)
    assert not meter.has_progressed()
