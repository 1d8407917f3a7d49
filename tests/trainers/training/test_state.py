import math

import pytest

from mixtune.runs.events import SourceEval
from mixtune.spec import parse_spec
from mixtune_trainers.training.selection import ranking
from mixtune_trainers.training.state import TrainerState, finite

SOURCES = [
    {"name": "a", "path": "a", "weight": 1},
    {"name": "b", "path": "b", "weight": 1},
    {"name": "replay", "path": "r", "weight": 1, "replay": True},
    {"name": "watched", "path": "w", "weight": 0},
]


def evaluated(losses, **settings):
    spec, state, states = parse_spec({"model": "m", "sources": SOURCES, "eval": settings}), TrainerState(), []
    for step, loss in enumerate(losses):
        state = TrainerState.model_validate_json(state.model_copy(update={"step": step}).model_dump_json())
        states.append(state := state.after_evaluation(spec, {"a": SourceEval(loss=loss, loss_tokens=10)}))
    return states


def test_patience_counts_evaluations_without_the_relative_gain():
    states = evaluated([2.0, 1.0, 0.97, 0.9, 0.89, 0.88], patience=2, min_improvement=0.05)
    assert [state.evaluations_without_gain for state in states] == [0, 0, 1, 0, 1, 2]
    assert [state.stop_reason for state in states] == [None] * 5 + ["patience"]
    assert states[-1].is_best


def test_a_loss_that_is_not_finite_is_never_best_and_is_no_gain():
    states = evaluated([1.0, 0.9, 0.4, None, 0.7], patience=2)
    assert [state.is_best for state in states] == [False, True, True, False, False]
    assert states[-1].stop_reason == "patience"


def test_only_trained_client_sources_decide_what_is_best():
    spec = parse_spec({"model": "m", "sources": SOURCES})
    losses = {"a": (1, 30), "b": (3, 10), "replay": (50, 99), "watched": (70, 99)}
    results = {name: SourceEval(loss=loss, loss_tokens=tokens) for name, (loss, tokens) in losses.items()}
    assert TrainerState(step=1).after_evaluation(spec, results).score == pytest.approx(1.5)


LOWEST, BY_CHANCE, SURELY_WORSE = [1, 2, 1, 2], [2, 1, 2, 1.5], [1.5, 2.4, 1.6, 2.5]


@pytest.mark.parametrize(
    ("evaluations", "delivered"),
    [
        ([LOWEST, BY_CHANCE], 2),
        ([LOWEST, SURELY_WORSE], 1),
        ([LOWEST, BY_CHANCE, SURELY_WORSE], 2),  # Each is held against the lowest, so small rises do not add up.
        ([SURELY_WORSE, BY_CHANCE, LOWEST], 3),
        ([LOWEST * 100, [2, 1.5, 1.5, 1.1] * 100, [1.01, 2.01, 1.01, 2.01] * 100], 2),
        ([[1], [2]], 2),
        ([LOWEST, [math.nan] * 4], 1),
    ],
)
def test_under_self_replay_an_earlier_step_must_be_better_by_more_than_chance(evaluations, delivered):
    spec, state, states = parse_spec({"model": "m", "sources": SOURCES}), TrainerState(), {}
    for step, rows in enumerate(evaluations, 1):
        state = TrainerState.model_validate_json(state.model_dump_json()).model_copy(update={"step": step})
        result = SourceEval(loss=finite(sum(rows) / len(rows)), loss_tokens=len(rows))
        state = state.model_copy(update={"ties_best": False}).after_evaluation(spec, {"a": result})
        states[step] = state = state.beside_best(rows)
    assert ranking(states)[0] == delivered
    assert len(state.best_losses) <= 64


def test_a_run_is_hopeless_after_five_bad_steps_or_without_one_good_one():
    assert not TrainerState(step=9, bad_steps=4).is_hopeless
    assert TrainerState(step=9, bad_steps=5).is_hopeless
    assert TrainerState(step=2, bad_steps=2, stop_reason="steps").is_hopeless
