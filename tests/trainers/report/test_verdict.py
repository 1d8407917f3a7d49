import numpy as np
import pytest

from mixtune.runs.summary import BudgetSummary, SourceSummary
from mixtune_trainers.driver.checkpointer import surplus
from mixtune_trainers.report.rows import change_interval
from mixtune_trainers.report.verdict import sentence
from mixtune_trainers.training.selection import ranking
from mixtune_trainers.training.state import TrainerState


def source(role, change=None, interval=None, rows=20):
    figures = {"eval_rows": rows, "eval_change": change, "eval_change_interval": interval}
    return SourceSummary(requested_share=0.5, realized_share=0.5, passes=1, skipped={}, role=role, **figures)


def test_the_interval_covers_the_true_change_about_95_times_in_100():
    random, covered = np.random.default_rng(1), 0
    for _ in range(60):
        before = random.uniform(20, 400, 60)
        low, high = change_interval(before, before * 1.02 + random.normal(0, 5, 60))
        covered += low <= 0.02 <= high
        assert high - low < 0.02, "unpaired, it would be twenty times as wide"
    assert 52 <= covered < 60


def test_there_is_no_interval_from_a_few_rows_or_a_loss_that_is_not_finite():
    assert change_interval([1, 2, 3], [1, 1, 1]) is None
    assert change_interval([1] * 9, [1] * 8 + [np.nan]) is None


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        (
            {"a": source("client", -0.4, (-0.5, -0.3))},
            "Held-out loss on a fell 40.0%; forgetting was not measured.",
        ),
        (
            {"a": source("client", -0.01, (-0.03, 0.01)), "b": source("watched", 0.05, (0.04, 0.06))},
            "Held-out loss on a stayed inside the noise (-1.00%); loss on b rose 5.00%.",
        ),
        (
            {"a": source("client", rows=0), "b": source("replay", 0.05, rows=2)},
            "Learning was not measured, since no trained row was held out; "
            "held-out loss on b rose 5.00% (on too few rows to tell from noise).",
        ),
        (
            {"a": source("client"), "b": source("replay", rows=0)},
            "Held-out loss on a is not finite; forgetting was not measured.",
        ),
    ],
)
def test_the_verdict_speaks_only_of_what_was_measured(sources, words):
    assert sentence(sources, None) == words


def test_a_budget_that_held_within_the_noise_is_called_that():
    budget = BudgetSummary(limit=0.01, held=True, beyond_noise=False, checkpoint_inside=True, source="b", rise=0.009)
    assert sentence({}, budget).endswith("the forgetting budget of 1% held, though by less than the noise.")


def test_the_best_checkpoint_inside_the_budget_is_kept_and_else_the_closest():
    standings = {1: (0.0, 0.9), 2: (0.0, 0.8), 3: (0.004, 0.5), 4: (0.002, 0.6), 5: None}
    standings = {step: TrainerState(standing=standing) for step, standing in standings.items()}
    assert ranking(standings)[0] == 2
    assert surplus(standings, keep=1) == [1, 3, 4]
    assert ranking({step: standings[step] for step in (3, 4, 5)})[0] == 4
