import math

import numpy as np
import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune_data.batch import Example
from mixtune_trainers.budget.probes import divide, next_probe, probe_tokens, rise_of, window

SOURCES = [{"name": "client", "path": "a.jsonl"}, {"name": "web", "path": "b.jsonl", "replay": True}]
SPEC = parse_spec({"model": "m", "sources": SOURCES, "mix": {"forgetting_budget": 0.01}})


def examples(*lines):
    return [Example("web", np.zeros(10, np.int32), np.arange(10) > 0, f"b.jsonl:{line}") for line in lines]


def test_the_pieces_of_a_row_stay_on_one_side_and_client_rows_all_judge():
    held_out = {"client": examples(1, 2), "web": examples(1, 2, 2, 3, 4, 1)}
    judging, steering = divide(SPEC, held_out)
    assert [example.origin[-1] for example in judging["web"]] == ["1", "1", "3"]
    assert [example.origin[-1] for example in steering["web"]] == ["2", "2", "4"]
    assert judging["client"] == held_out["client"]
    assert divide(SPEC.changed({"mix.forgetting_budget": None}), held_out) == (held_out, {})


@pytest.mark.parametrize(("steps", "cost"), [(40, 0.2), (300, 0.1), (20_000, 0.1)])
def test_probes_are_dense_at_first_and_take_their_share_of_the_compute(steps, cost):
    probes = [1]
    while (step := next_probe(probes[-1], steps)) < steps:
        probes.append(step)
    assert probes[:6] == [1, 2, 3, 4, 6, 8]
    assert len(probes) * probe_tokens(steps, 1000, "full") / 3 == pytest.approx(cost * steps * 1000)


def test_probes_take_the_rows_in_turn_and_never_too_few():
    rows = examples(*range(8))
    assert window(rows, 5, tokens=55) == [[5], [6], [7], [0], [1]]
    assert window(rows, 10, tokens=1) == [[2], [3], [4], [5]]
    assert len(window(rows, 3, tokens=math.inf)) == 8


def test_the_noise_that_a_probe_states_is_the_spread_of_probes():
    random = np.random.default_rng(0)
    probes = []
    for _ in range(500):
        before = random.uniform(50, 400, 30)
        probes.append(rise_of(before, before * 1.01 + random.normal(0, 3, 30)))
    rises = [probe.rise for probe in probes]
    assert np.mean(rises) == pytest.approx(0.01, abs=3e-4)
    assert np.mean([probe.noise for probe in probes]) == pytest.approx(np.std(rises), rel=0.1)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_reads_as_a_huge_rise(bad):
    assert 1 < rise_of([1, 2], [1, bad]).rise < math.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mix.forgetting_budget": 1}, "such as 0.01 for 1%"),
        ({"mix.forgetting_budget": "1%"}, "such as 0.01 for 1%"),
        ({"sources.web.replay": False}, "needs a source with `replay: true`"),
        ({"sources.client.weight": 0, "train.steps": 5}, "needs a trained source"),
        ({"mix.schedule": [{"at": 0.5, "weights": {"client": 1}}]}, "cannot be combined with mix.schedule"),
    ],
)
def test_a_budget_that_cannot_be_held_is_refused(change, message):
    with pytest.raises(UserError, match=message) as refusal:
        SPEC.changed(change)
    assert refusal.value.param == "mix.forgetting_budget"
