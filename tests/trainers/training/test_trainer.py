"""The loop over stops, layouts and bad steps, on forked ranks."""

import math

import pytest
import torch
import torch.distributed as dist

from mixtune.errors import RunError
from mixtune.runs.checkpoints import checkpoint_steps
from mixtune.spec import load_spec, parse_spec
from tests.support.local_run import LocalRun
from tests.support.models import save_tiny_model
from tests.support.runs import mixed_spec, write_rows
from tests.support.training import layout


@pytest.fixture
def start(tmp_path, tiny_model):
    def starter(name="run", **sections):
        return LocalRun(load_spec(mixed_spec(tmp_path, tiny_model, **sections)), tmp_path / name)

    return starter


def column(run, field):
    return [getattr(event, field) for event in run.events("step")]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_goes_on_under_any_worker_count_and_zero_stage(start, method):
    whole = start("whole", tune={"method": method}).train(layout())
    moved = start("moved", tune={"method": method})
    for workers, stage, stop_at in [(2, 3, 3), (1, 0, 5), (3, 3, 10), (2, 2, None)]:
        moved.train(layout(workers, stage, micro_batch_tokens=130), stop_at=stop_at)
        assert moved.checkpointer.latest.step == (stop_at or 12)
    assert moved.checkpointer.latest.sources["client"].passes > 1.2, "the last stop came in the second pass"
    assert column(moved, "step") == list(range(1, 13))
    assert column(moved, "batch_digest") == column(whole, "batch_digest")
    assert column(moved, "learning_rate") == column(whole, "learning_rate")
    assert column(moved, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
    assert moved.checkpointer.latest.losses == pytest.approx(whole.checkpointer.latest.losses, abs=1e-4)
    assert moved.checkpointer.latest.losses_before == pytest.approx(whole.checkpointer.latest.losses_before, abs=1e-5)


@pytest.mark.parametrize("tune", [{"dropout": 0.2}, {"method": "full"}], ids=["lora", "full"])
def test_in_the_same_layout_the_final_weights_are_bit_identical_with_dropout(tmp_path, tune):
    save_tiny_model(tmp_path / "base", attention_dropout=0.1)
    spec = load_spec(mixed_spec(tmp_path, tmp_path / "base", tune=tune, train={"steps": 6}))
    two = layout(2, 2, micro_batch_tokens=130)
    whole = LocalRun(spec, tmp_path / "whole").train(two).weights()
    stopped = LocalRun(spec, tmp_path / "stopped").train(two, stop_at=3).train(two).weights()
    assert whole.keys() == stopped.keys()
    assert all(torch.equal(whole[name], stopped[name]) for name in whole)


def test_a_long_system_prompt_is_computed_once_a_step_with_the_same_losses(tmp_path, tiny_model):
    system = {"role": "system", "content": "Be brief and kind. " * 6}
    turns = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(30))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [system, *one]} for one in turns])
    settings = {"train": {"steps": 3, "batch_examples": 8, "learning_rate": 1e-2}, "self_replay": False}
    spec = parse_spec({"model": str(tiny_model), "sources": [{"path": str(rows), "holdout": 6}], **settings})
    apart = LocalRun(spec, tmp_path / "apart").train(layout(micro_batch_tokens=1))

    def in_one_pass(trainer):
        def train_step(step, micro_batches, *rest, own=trainer.engine.train_step):
            assert list(map(len, micro_batches)) == [4]
            return own(step, micro_batches, *rest)

        trainer.engine.train_step = train_step

    two_rows = layout(2, 3, micro_batch_tokens=2 * apart.plan.longest)
    shared = LocalRun(spec, tmp_path / "shared").train(two_rows, prepare=in_one_pass)
    for field in ("loss", "grad_norm"):
        assert column(shared, field) == pytest.approx(column(apart, field), rel=1e-4)
    assert shared.checkpointer.latest.losses == pytest.approx(apart.checkpointer.latest.losses, abs=1e-4)


def spoil(steps):
    """Makes a gradient infinite on rank 1 alone, in these steps."""

    def prepare(trainer):
        engine = trainer.engine
        train_step, now = engine.train_step, {}
        parameter = next(p for p in engine.step.model.parameters() if p.requires_grad)
        parameter.register_hook(lambda grad: grad + math.inf if dist.get_rank() and now["step"] in steps else grad)
        engine.train_step = lambda step, *rest: now.update(step=step) or train_step(step, *rest)

    return prepare


def test_one_infinite_gradient_is_skipped_by_all_ranks_with_its_rows_named(start):
    run = start(train={"steps": 4}).train(layout(2, 2), prepare=spoil({2}))
    assert column(run, "skipped") == [False, True, False, False]
    [notice] = [event for event in run.events("notice") if event.step]
    assert notice.step == 2
    assert "client.jsonl:" in notice.message
    assert all(weight.isfinite().all() for weight in run.weights().values())


def test_several_bad_steps_in_a_row_fail_the_run_with_advice(start):
    run = start()
    with pytest.raises(RunError, match=r"5 steps in a row\. Lower train\.learning_rate"):
        run.train(layout(2, 0), prepare=spoil(range(2, 99)))
    assert column(run, "skipped") == [False] + [True] * 5


def test_the_best_step_is_saved_and_kept_even_off_the_checkpoint_schedule(start):
    def worsen_from_step_6(trainer):
        engine = trainer.engine
        train_step = engine.train_step
        engine.train_step = lambda step, rows, loss, rate: train_step(step, rows, loss, -rate if step > 5 else rate)

    settings = {"eval": {"every": 1, "patience": 3}, "checkpoints": {"every": 100, "keep": 1}}
    run = start(**settings, train={"schedule": "constant"}).train(layout(), prepare=worsen_from_step_6)
    losses = [event.sources["client"].loss for event in run.events("eval")]
    assert losses.index(min(losses)) == 5
    assert (run.checkpointer.latest.step, run.checkpointer.latest.stop_reason) == (8, "patience")
    assert run.checkpointer.selected("best").step == 5
    assert checkpoint_steps(run.folder) == [5, 8]
