import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mixtune.runs.events import EVENT, EvalEvent, SourceEval, SourceStep, StatusEvent
from mixtune_service.curves import metrics, thinned
from mixtune_service.history import History
from tests.service.site import numbered, step

LOSSES = st.none() | st.floats(0, 20)
EVENTS = st.builds(step, st.integers(1, 8), loss=LOSSES) | st.builds(
    StatusEvent, status=st.just("running"), step=st.integers(0, 8)
)


def history_of(*parts, sources=("client",), unit="loss_tokens"):
    history = History.empty(sources, unit)
    for part in parts:
        bodies = [(event.type, EVENT.dump_json(event).decode()) for event in numbered(part, history.last_seq + 1)]
        history = history.extended(bodies, history.last_seq + len(part))
    return history


@settings(max_examples=40)
@given(st.lists(st.lists(EVENTS, max_size=10), max_size=3))
def test_a_history_read_in_parts_has_the_steps_that_a_replay_of_its_events_leaves(parts):
    losses = {}
    for event in (event for part in parts for event in part):
        if event.type == "step":
            losses[event.step] = event.loss
        else:
            losses = {number: loss for number, loss in losses.items() if number <= event.step}
    curve = metrics(history_of(*parts), 100).sources["client"].get("loss")
    shown = list(zip(curve.steps, curve.values, strict=True)) if curve else []
    assert shown == sorted((number, loss) for number, loss in losses.items() if loss is not None)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=60), st.integers(4, 20))
def test_thinning_stays_within_its_points_and_keeps_both_extremes(values, points):
    curve = thinned(np.arange(len(values), dtype=float), np.array(values), points)
    assert len(curve.steps) <= points
    assert curve.values == [values[index] for index in curve.steps]
    assert (min(curve.values), max(curve.values)) == (min(values), max(values))


def test_the_delivered_mix_is_counted_in_the_unit_of_the_weights():
    def mixed(number, **examples):
        sources = {name: SourceStep(examples=n, tokens=50, loss_tokens=9, loss=1) for name, n in examples.items()}
        return step(number).model_copy(update={"sources": sources})

    events = [mixed(1, a=5), *(mixed(number, a=1, b=3) for number in range(2, 7))]
    curves = metrics(history_of(events, sources=("a", "b"), unit="examples"), 100).sources["b"]
    assert (curves["share"].values[0], curves["share"].values[-1]) == (0, 15 / 25)
    assert curves["recent_share"].values[-1] == 0.75


def test_a_metric_of_any_name_has_a_curve_from_the_step_that_first_has_it():
    def measured(number, **named):
        source = SourceStep(examples=1, tokens=1, loss_tokens=1, loss=1, metrics=named)
        return step(number).model_copy(update={"sources": {"metrics": source, "plain": step(1).sources["client"]}})

    odd = 'reward/"é"'
    held_out = EvalEvent(step=3, sources={"metrics": SourceEval(loss=1, loss_tokens=1, metrics={"margin": 0.5})})
    parts = [measured(1, margin=None)], [measured(2, margin=2, **{odd: 7})], [measured(3, margin=3), held_out]
    sources = metrics(history_of(*parts, sources=("metrics", "plain")), 100).sources
    named = {key: (curve.steps, curve.values) for key, curve in sources["metrics"].items() if "metrics." in key}
    assert named == {
        "metrics.margin": ([2, 3], [2, 3]),
        f"metrics.{odd}": ([2], [7]),
        "eval_metrics.margin": ([3], [0.5]),
    }
    assert not any("metrics." in key for key in sources["plain"])


def test_a_long_restart_is_one_notice_and_keeps_its_cause():
    running = StatusEvent(status="running", step=0)
    restart = [StatusEvent(status="restarting", reason=reason) for reason in ("A node died.", "still waiting.")]
    shown = metrics(history_of([running, *restart, running]), 100)
    assert [notice.message for notice in shown.notices] == ["The workers restarted. A node died."]
    assert [restart.reason for restart in shown.restarts] == ["A node died."]
