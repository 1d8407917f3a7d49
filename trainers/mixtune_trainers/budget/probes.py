"""Which rows steer and which judge, when a probe is taken and how large it is, and what it reads. Pure."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mixtune.runs.events import Rise
from mixtune.spec import JobSpec
from mixtune_data.batch import Example

Rows = list[list[int]]
"""For each row, the places of its examples in a list."""

_GROWTH = 1.4
_LONGEST_GAP_STEPS, _LONGEST_GAP_SHARE = 6, 1 / 40
_SHORT_RUN_STEPS = 100
_COST_OF_SHORT_RUN, _COST = 0.2, 0.1
FORWARD_PASSES_IN_A_STEP = {"full": 3, "lora": 2}
_LEAST_ROWS = 4
_NOT_FINITE = Rise(rise=1000.0, noise=0, rows=0)


def rows_of(examples: Sequence[Example]) -> Rows:
    places: dict[str, list[int]] = {}
    for index, example in enumerate(examples):
        places.setdefault(example.origin, []).append(index)
    return list(places.values())


def divide(
    spec: JobSpec, held_out: Mapping[str, Sequence[Example]]
) -> tuple[dict[str, list[Example]], dict[str, list[Example]]]:
    """The examples that judge, and those that steer: under a budget, every second row of each replay source."""
    judging, steering = {name: list(examples) for name, examples in held_out.items() if examples}, {}
    for source in spec.sources:
        if source.replay and spec.mix.forgetting_budget is not None:
            examples = held_out[source.name]
            rows = [[examples[index] for index in row] for row in rows_of(examples)]
            judging[source.name] = [example for row in rows[::2] for example in row]
            steering[source.name] = [example for row in rows[1::2] for example in row]
    return judging, steering


def next_probe(step: int, total_steps: int) -> int:
    """Every step at first, where the damage is done; then at gaps that grow up to a limit."""
    longest = max(_LONGEST_GAP_STEPS, round(total_steps * _LONGEST_GAP_SHARE))
    return step + min(max(round(step * _GROWTH) - step, 1), longest)


def probe_tokens(total_steps: int, step_tokens: float, method: str) -> float:
    """The size at which all of a run's probes take their share of its compute."""
    probes, step = 0, 1
    while step < total_steps:
        probes, step = probes + 1, next_probe(step, total_steps)
    cost = _COST_OF_SHORT_RUN if total_steps < _SHORT_RUN_STEPS else _COST
    return cost * FORWARD_PASSES_IN_A_STEP[method] * total_steps * step_tokens / max(probes, 1)


def window(examples: Sequence[Example], first_row: int, tokens: float) -> Rows:
    """The next rows that make up `tokens`. Probes take the rows in turn, so that no row's quirk steers for long."""
    rows = rows_of(examples)
    turn = first_row % len(rows)
    chosen: Rows = []
    for row in rows[turn:] + rows[:turn]:
        tokens -= sum(examples[index].tokens for index in row)
        if tokens < 0 and len(chosen) >= _LEAST_ROWS:
            break
        chosen.append(row)
    return chosen


def rise_of(before: Sequence[float], after: Sequence[float]) -> Rise:
    """From the summed losses of the same rows. The noise is the standard error of a ratio of sums."""
    base, change = np.array(before), np.subtract(after, before)
    total, rows = max(float(base.sum()), 1e-9), len(base)
    if not np.isfinite(change).all():
        return _NOT_FINITE
    rise = float(change.sum()) / total
    spread = float(np.square(change - rise * base).sum()) * rows / max(rows - 1, 1)
    return Rise(rise=rise, noise=math.sqrt(spread) / total, rows=rows)
