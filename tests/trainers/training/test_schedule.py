import pytest

from mixtune.spec import parse_spec
from mixtune_trainers.training.schedule import is_due, learning_rate


def rates(steps, **train):
    spec = parse_spec({"model": "m", "sources": [{"name": "a", "path": "a"}], "train": {"learning_rate": 1, **train}})
    return [learning_rate(spec, step, (step - 1) / steps, step / steps, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize("warmup", [2, 1 / 3])
def test_warm_up_rises_to_the_peak_and_no_step_has_rate_zero(warmup):
    assert rates(6, schedule="linear", warmup=warmup) == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])


def test_cosine_falls_towards_its_floor():
    assert rates(4, warmup=0, min_learning_rate=0.2) == pytest.approx([1, 0.88284, 0.6, 0.31716], abs=1e-5)


def test_short_runs_and_constant_rates_train_at_the_peak():
    assert rates(1) == [1]
    assert rates(3, schedule="constant", warmup=0) == [1, 1, 1]
    assert rates(2, warmup=4) == [0.25, 0.5]


@pytest.mark.parametrize(
    ("every", "due"), [(4, [4, 8]), (0.2, [2, 4, 6, 8, 10]), (0.35, [4, 7]), ("epoch", [4, 7, 10])]
)
def test_intervals_follow_steps_progress_or_epochs(every, due):
    steps = range(1, 11)
    assert [s for s in steps if is_due(every, s, ((s - 1) / 10, s / 10), ((s - 1) * 0.3, s * 0.3))] == due
