"""The budget in the real loop, with a tiny model that has learned the general text and so has something to forget."""

import json

import pytest
import torch

from mixtune.errors import UserError
from mixtune.spec import load_spec
from mixtune_data.mix.schedule import WEIGHT_DELAY_STEPS
from mixtune_data.store import load_held_out
from mixtune_trainers.budget.controller import LEAST_REPLAY
from mixtune_trainers.budget.probes import divide
from mixtune_trainers.training.schedule import learning_rate
from mixtune_trainers.training.selection import saved_states
from tests.support.local_run import LocalRun
from tests.support.training import layout
from tests.trainers.budget.jobs import budget_spec, decisions


@pytest.fixture(scope="module")
def spec(tmp_path_factory, knowing_model):
    return load_spec(budget_spec(tmp_path_factory.mktemp("budget"), knowing_model))


@pytest.fixture(scope="module")
def steered(spec, tmp_path_factory):
    return LocalRun(spec, tmp_path_factory.mktemp("steered")).train(layout())


def rise(run, step, name="general"):
    losses = {event.step: event.sources[name].loss for event in run.events("eval")}
    return losses[step] / losses[0] - 1


def scheduled_rates(run):
    steps = run.events("step")
    before = [0, *(event.progress for event in steps)]
    return [learning_rate(run.spec, e.step, before[e.step - 1], e.progress, run.plan.steps) for e in steps]


def test_the_budget_holds_where_the_same_run_without_one_breaks_it(spec, steered, tmp_path):
    free = LocalRun(spec.changed({"mix.forgetting_budget": None}), tmp_path).train(layout())
    delivered = steered.checkpointer.selected("best").step
    assert rise(steered, delivered) <= spec.mix.forgetting_budget < rise(free, free.checkpointer.selected("best").step)
    assert rise(steered, delivered, "client") < -0.02


def test_a_rate_applies_at_the_next_step_and_a_share_after_the_delay(steered):
    taken = decisions(steered.events("mix"))
    assert [event.measured_step for event in taken[:4]] == [1, 2, 3, 4]
    assert min(event.learning_rate_factor for event in taken) < 1
    for event, scheduled in zip(steered.events("step"), scheduled_rates(steered), strict=True):
        factors = [1, *(d.learning_rate_factor for d in taken if d.measured_step < event.step)]
        shares = [0.8, *(d.weights["client"] for d in taken if d.measured_step + WEIGHT_DELAY_STEPS <= event.step)]
        assert event.learning_rate == pytest.approx(scheduled * factors[-1])
        assert event.peak_learning_rate == pytest.approx(max(scheduled_rates(steered)))
        assert event.sources["client"].weight == pytest.approx(shares[-1])


def test_a_resumed_run_has_the_same_batches_decisions_and_weights(spec, steered, tmp_path):
    run = LocalRun(spec, tmp_path).train(layout(), stop_at=3).train(layout(), stop_at=13).train(layout())
    assert [event.batch_digest for event in run.events("step")] == [e.batch_digest for e in steered.events("step")]
    assert decisions(run.events("mix")) == decisions(steered.events("mix"))
    torch.testing.assert_close(run.weights(), steered.weights(), rtol=0, atol=0)


def test_the_rows_that_judge_steer_nothing(spec, steered, tmp_path):
    judging, steering = (part["general"] for part in divide(spec, load_held_out(steered.folder)))
    assert {example.origin for example in judging}.isdisjoint(example.origin for example in steering)
    assert steered.events("eval")[0].sources["general"].loss_tokens == sum(e.loss_tokens for e in judging)

    def spoil_judging_rows(trainer):
        log_probs, origins = trainer.engine.log_probs, {example.origin for example in judging}
        noise = torch.Generator().manual_seed(0)

        def spoiled(examples, **options):
            pairs = zip(examples, log_probs(examples, **options), strict=True)
            return [own - 20 * torch.rand(1, generator=noise) * (one.origin in origins) for one, own in pairs]

        trainer.engine.log_probs = spoiled

    run = LocalRun(spec, tmp_path).train(layout(), prepare=spoil_judging_rows)
    assert rise(run, 24) != pytest.approx(rise(steered, 24), abs=0.01)
    assert decisions(run.events("mix")) == decisions(steered.events("mix"))
    assert run.checkpointer.selected("best").standing == steered.checkpointer.selected("best").standing


def test_a_gentle_run_keeps_its_rate_and_drops_replay_to_the_floor(spec, tmp_path):
    run = LocalRun(spec.changed({"train.learning_rate": 1e-6}), tmp_path).train(layout())
    assert [event.learning_rate for event in run.events("step")] == scheduled_rates(run)
    assert run.events("mix")[-1].weights["general"] == pytest.approx(LEAST_REPLAY)


def test_a_watched_source_cuts_the_rate_and_is_never_trained_on_two_workers(spec, tmp_path):
    run = LocalRun(spec.changed({"sources.general.weight": 0}), tmp_path).train(layout(2))
    assert all(set(event.sources) == {"client"} for event in run.events("step"))
    assert min(event.learning_rate_factor for event in run.events("mix")) < 0.2
    # At this rate and with no replay to repair it, no checkpoint is inside. The closest comes first, not the best.
    selected, saved = run.checkpointer.selected("best"), saved_states(run.folder).values()
    assert selected.standing[0] == min(state.standing[0] for state in saved) > 0
    assert selected.score > run.checkpointer.latest.score


def test_a_run_that_misses_its_budget_is_scaled_back_into_it_or_says_that_it_missed(spec, tmp_path):
    watched = spec.changed({"sources.general.weight": 0, "train.steps": 8, "train.warmup": 0, "eval.every": 4})
    scaled = LocalRun(watched, tmp_path / "scaled").train(deliver=True)
    assert scaled.checkpointer.latest.is_outside
    assert (scaled.summary.selected_step, scaled.summary.forgetting_budget.held) == (9, True)

    missed = LocalRun(watched.changed({"mix.forgetting_budget": 1e-5}), tmp_path / "missed").train(deliver=True)
    assert (missed.summary.scaled_back, missed.summary.forgetting_budget.held) == (None, False)
    assert "was missed" in missed.events("status")[-1].reason
    assert "was missed" in missed.folder.report_file.read_bytes().decode()


def test_more_replay_makes_an_epoch_longer_and_cuts_no_row(spec, tmp_path):
    settings = {"train.steps": None, "train.epochs": 2, "mix.forgetting_budget": 0.002, "train.learning_rate": 0.05}
    run = LocalRun(spec.changed(settings), tmp_path).train(layout())
    trained = sum(event.sources["client"].examples for event in run.events("step") if "client" in event.sources)
    assert trained == 2 * run.plan.sizes["client"].examples
    assert len(run.events("step")) > run.plan.steps + 1


def test_a_budget_without_rows_to_measure_is_refused_before_training(spec, tmp_path):
    with pytest.raises(UserError, match=r"'general'.*it has 3\. Give it a holdout") as refusal:
        LocalRun(spec.changed({"sources.general.holdout": 3}), tmp_path).train()
    assert refusal.value.param == "sources[1].holdout"


def test_the_state_survives_json(steered):
    state = steered.checkpointer.latest
    assert type(state).model_validate(json.loads(state.model_dump_json())) == state
