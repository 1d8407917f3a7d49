import itertools

import numpy as np
import pytest

from mixtune.runs.events import Rise
from mixtune_trainers.budget.controller import (
    LEAST_FACTOR,
    LEAST_REPLAY,
    MOST_REPLAY,
    Clock,
    Controls,
    Mix,
    decide,
    grace_left,
)
from tests.trainers.budget.simulation import BUDGET, simulate

SEEDS = range(20)


@pytest.mark.parametrize("steps", [40, 1000])
def test_a_rate_that_would_cost_four_budgets_is_held_to_one_and_not_strangled(steps):
    assert simulate(0.04, steps=steps, steer=False).rises[-1] > 2 * BUDGET
    courses = [simulate(0.04, steps=steps, seed=seed) for seed in SEEDS]
    ends = sorted(course.rises[-1] for course in courses)
    assert ends[0] > 0.3 * BUDGET
    assert ends[-2] <= BUDGET
    assert ends[-1] <= 1.2 * BUDGET
    assert all(min(course.factors) > 4 * LEAST_FACTOR and max(course.shares) < MOST_REPLAY for course in courses)


@pytest.mark.parametrize("repair", [1, 10])
def test_it_settles_and_does_not_swing_between_its_limits(repair):
    swings = []
    for seed in SEEDS:
        course = simulate(0.04, steps=1000, seed=seed, repair=repair)
        middle = slice(len(course.shares) // 2, -len(course.shares) // 4)
        assert np.abs(np.diff(course.shares[middle])).mean() < (MOST_REPLAY - LEAST_REPLAY) / 10
        assert min(course.shares[middle]) > 2 * LEAST_REPLAY
        assert np.median(course.shares[middle]) < MOST_REPLAY
        assert min(course.factors[middle]) > 3 * LEAST_FACTOR
        assert course.rises[-1] < BUDGET
        swings.append(np.ptp(course.rises[400:750]))
    assert np.median(swings) < 0.4 * BUDGET


@pytest.mark.parametrize("share", [0.1, 0.55])
def test_a_gentle_run_keeps_its_rate_and_replay_falls_to_the_floor(share):
    for seed in SEEDS:
        course = simulate(0.001, share=share, seed=seed)
        assert set(course.factors) == {1}
        assert course.shares[-1] == pytest.approx(LEAST_REPLAY)
        assert all(later <= earlier for earlier, later in itertools.pairwise(course.shares))


def test_the_jump_of_the_first_step_strangles_no_run_that_has_replay_to_repair_it():
    courses = [simulate(0.04, jump=0.02, repair=2, seed=seed) for seed in SEEDS]
    assert np.median([course.rises[-1] for course in courses]) < BUDGET
    assert np.median([np.mean(course.factors) for course in courses]) > 0.2
    assert np.median([np.mean(course.shares) for course in courses]) < 0.35


def test_a_jump_is_forgiven_only_to_a_source_that_is_replayed_and_only_at_first():
    def factor(mix, grace):
        measured = {"web": Rise(rise=0.02, noise=0.0005, rows=10)}
        return decide(Controls.starting(mix), measured, mix, BUDGET, Clock(1, 10, grace=grace)).factor

    replayed, watched = Mix({"client": 0.9}, {"web": 0.1}), Mix({"client": 1}, {})
    assert factor(replayed, grace=1) > 2 * factor(replayed, grace=0)
    assert factor(watched, grace=1) == factor(watched, grace=0) == factor(replayed, grace=0)
    assert grace_left(step=100, progress=0.001) == grace_left(step=7, progress=0.7) == 0


def test_a_watched_source_is_held_by_the_rate_alone():
    courses = [simulate(0.04, share=0, steps=1000, seed=seed) for seed in SEEDS]
    assert np.median([course.rises[-1] for course in courses]) < BUDGET
    assert simulate(0.04, share=0, steps=1000, steer=False).rises[-1] > 4 * BUDGET


def test_damage_beyond_repair_ends_at_the_limits_and_within_them():
    course = simulate(100, steps=200)
    assert min(course.factors) == LEAST_FACTOR
    assert max(course.shares) == pytest.approx(MOST_REPLAY)


def decided(mix, **rises):
    measured = {name: Rise(rise=rise, noise=0.0005, rows=10) for name, rise in rises.items()}
    return decide(Controls.starting(mix), measured, mix, BUDGET, Clock(past=1, ahead=10))


def test_replay_grows_for_the_source_that_is_forgotten_and_own_sources_keep_their_ratio():
    mix = Mix({"a": 0.6, "b": 0.2}, {"web": 0.1, "code": 0.1})
    weights = decided(mix, web=0, code=0.02).weights(mix)
    assert weights["web"] < 0.1 < weights["code"]
    assert weights["a"] / weights["b"] == pytest.approx(3)
    assert sum(weights.values()) == pytest.approx(1)


def test_a_watched_source_cuts_the_rate_and_calls_on_the_others_replay():
    mix = Mix({"client": 0.9}, {"web": 0.1})
    controls = decided(mix, web=0, chat=0.02)
    assert controls.factor < 1
    assert controls.replay_share > 0.1
