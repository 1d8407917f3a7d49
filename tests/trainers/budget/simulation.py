"""A model of forgetting to steer: damage grows with the square of the rate, and training repairs it, replay most."""

import math
from dataclasses import dataclass

import numpy as np

from mixtune.runs.events import Rise
from mixtune_data.mix.schedule import WEIGHT_DELAY_STEPS
from mixtune_trainers.budget.controller import Clock, Controls, Mix, decide, grace_left
from mixtune_trainers.budget.probes import next_probe

BUDGET = 0.01


@dataclass
class Course:
    rises: list[float]
    """The true one after each step."""
    factors: list[float]
    shares: list[float]
    """Like `factors`, after each decision."""


def _schedule(progress):
    return progress / 0.05 if progress < 0.05 else (1 + math.cos(math.pi * (progress - 0.05) / 0.95)) / 2


def simulate(harm, *, steps=40, share=0.1, noise=0.003, seed=0, repair=1, jump=0.0, steer=True):
    """Without replay or steering the rise ends near `harm`. `noise` is a probe's standard error at a rise of 1%.

    `jump` is what the first step adds besides.
    """
    random = np.random.default_rng(seed)
    mix = Mix({"client": 1 - share}, {"web": share} if share else {})
    controls, orders, probe, rise = Controls.starting(mix), {}, 1, jump
    course = Course([], [], [])
    schedule = np.array([_schedule((step + 0.5) / steps) for step in range(steps)])
    for step in range(1, steps + 1):
        share = orders.get(step, share)
        rate = schedule[step - 1] * controls.factor
        rise += repair * (4.2 * harm * rate**2 * (1 - 0.3 * share) - rate * (1.5 + 8 * share**0.5) * rise) / steps
        course.rises.append(rise)
        if steer and step == probe:
            error = noise * math.sqrt(rise / 0.01)
            measured = Rise(rise=rise + error * random.normal(), noise=error * random.uniform(0.7, 1.3), rows=10)
            past, ahead = np.square(schedule[:step]).sum(), np.square(schedule[step:]).sum()
            clock = Clock(past, ahead, step / steps <= 0.05, grace_left(step, step / steps))
            controls = decide(controls, {"web": measured}, mix, BUDGET, clock)
            orders[step + WEIGHT_DELAY_STEPS] = controls.weights(mix).get("web", 0)
            course.factors.append(controls.factor)
            course.shares.append(orders[step + WEIGHT_DELAY_STEPS])
            probe = next_probe(step, steps)
    return course
