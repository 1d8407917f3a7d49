"""From measured forgetting to a factor on the learning rate and a share of replay. Pure.

The rate causes damage, at once, so it follows how fast the loss is rising: it is the highest at which the rise stays
within the aim. Replay repairs damage, slowly, so its share follows how far the loss will have risen. A rate that was
cut for as long as the rise stayed high would stop the training, and with it the repair.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from mixtune.runs.events import Rise
from mixtune.trainers.budget.trend import Trend

AIM = 0.7
"""Of the budget. The rest is a margin, because the rows that judge are not the rows that steer."""
LEAST_FACTOR = 0.02
LEAST_REPLAY, MOST_REPLAY = 0.02, 0.7
_LEAST_ROOM = 0.2
"""Of the budget, that a whole run's steps may add beyond the aim: without steps, replay repairs nothing."""
_CHEAP_REPLAY, _CHEAP_PRESSURE = 0.2, 0.35
"""The first fifth of replay costs less learning than a lower rate does, so it is bought while the rate is held back:
half of it at once, since a share that has sunk to its floor would take too long to climb."""
_FORESIGHT = 4
"""A slope is trusted for this many times the training that it was seen in, since forgetting levels off."""
_FIRST_CLIMB, _LEAST_CLIMB = 0.3, 0.05
_LARGEST_MOVE = 0.7
"""Of the logarithm of replay's odds, in one decision."""
_LEAST_GAIN = 0.1


class Clock(NamedTuple):
    """The run's exposure (see `trend`) up to now and from now on, both as scheduled, without any factor."""

    past: float
    ahead: float
    warming: bool = False
    """The rate has yet to reach its peak, so a run that looks gentle may not be."""


class Mix(NamedTuple):
    """The weights that a run starts with."""

    own: dict[str, float]
    replay: dict[str, float]
    """Without the watched sources."""

    @property
    def odds(self) -> dict[str, float]:
        return {name: weight / sum(self.own.values()) for name, weight in self.replay.items()}

    def at(self, odds: Mapping[str, float]) -> dict[str, float]:
        """The weights in which each replay source has these odds against all of the user's own data."""
        whole = 1 + sum(odds.values())
        own = {name: weight / sum(self.own.values()) / whole for name, weight in self.own.items()}
        return own | {name: part / whole for name, part in odds.items()}


class Dial(BaseModel):
    """A positive value whose moves shrink whenever they turn round, so that it settles despite noise and delay."""

    model_config = ConfigDict(frozen=True)

    value: float
    gain: float = 1.0
    rising: bool | None = None

    def moved(self, by: float, least: float, most: float) -> Self:
        """`by` is added to the logarithm."""
        if by == 0 or self.value == (most if by > 0 else least):
            return self
        turned = self.rising is not None and self.rising != (by > 0)
        gain = max(self.gain * 0.6, _LEAST_GAIN) if turned else min(self.gain * 1.2, 1.0)
        value = min(max(self.value * math.exp(by * gain), least), most)
        return type(self)(value=value, gain=gain, rising=by > 0)


class Controls(BaseModel):
    model_config = ConfigDict(frozen=True)

    factor: float = 1.0
    climb: float = _FIRST_CLIMB
    """The most that the factor may rise in one decision, relatively. It halves whenever a rise is taken back."""
    climbed: bool = False
    odds: dict[str, Dial]
    trends: dict[str, Trend] = Field(default_factory=dict)
    past: float = 0
    """`Clock.past` at the last decision."""
    exposure: float = 0
    """The same with the factors that applied."""

    @classmethod
    def starting(cls, mix: Mix) -> Self:
        return cls(odds={name: Dial(value=odds) for name, odds in mix.odds.items()})

    @property
    def replay_share(self) -> float:
        odds = sum(dial.value for dial in self.odds.values())
        return odds / (1 + odds)

    def weights(self, mix: Mix) -> dict[str, float]:
        return mix.at({name: dial.value for name, dial in self.odds.items()})


def decide(controls: Controls, rises: Mapping[str, Rise], mix: Mix, budget: float, clock: Clock) -> Controls:
    """`rises` has every replay source, the watched ones too."""
    exposure = controls.exposure + controls.factor**2 * (clock.past - controls.past)
    trends = {}
    for name, measured in rises.items():
        seen, known = (exposure, measured.rise / budget, measured.noise / budget), controls.trends.get(name)
        trends[name] = known.after(*seen, ageing=1 - controls.past / clock.past) if known else Trend.first(*seen)

    horizon = min(clock.ahead, _FORESIGHT * clock.past)
    least_room = _LEAST_ROOM * clock.ahead / (clock.past + clock.ahead)
    bearable = min(_factor(controls.factor, trend, horizon, least_room) for trend in trends.values())
    factor = max(min(bearable, controls.factor * (1 + controls.climb), 1.0), LEAST_FACTOR)
    cut = factor < controls.factor

    least = 0 if clock.warming else -_LARGEST_MOVE
    pressures = {name: max(_pressure(trend, factor**2 * horizon), least) for name, trend in trends.items()}
    buying = factor < 1 and controls.replay_share < _CHEAP_REPLAY
    if buying:
        culprit = max(pressures, key=pressures.__getitem__)
        pressures[culprit] = max(pressures[culprit], _CHEAP_PRESSURE)
    # A watched source has no replay of its own, so all the others' helps out.
    watched = [pressure for name, pressure in pressures.items() if name not in mix.replay]
    odds = {
        name: dial.moved(max([pressures[name], *watched]), *_odds_limits(mix, name, buying))
        for name, dial in controls.odds.items()
    }
    return Controls(
        factor=factor,
        climb=max(controls.climb / 2, _LEAST_CLIMB) if cut and controls.climbed else controls.climb,
        climbed=factor > controls.factor or (controls.climbed and not cut),
        odds=odds,
        trends=trends,
        past=clock.past,
        exposure=exposure,
    )


def _factor(now: float, trend: Trend, horizon: float, least_room: float) -> float:
    """It falls if even the hopeful slope would pass the aim, rises if even the fearful one would not, or stays."""
    room = max(AIM - trend.rise, least_room)
    most, least = (math.sqrt(room / (slope * horizon)) if slope * horizon else math.inf for slope in trend.slopes)
    return min(max(now, least), most)


def _pressure(trend: Trend, coming_exposure: float) -> float:
    """How far the rise will be above the aim or, negative, below it."""
    excess = round(trend.rise + trend.slopes[0] * coming_exposure - AIM, 9)
    return min(excess, _LARGEST_MOVE)


def _odds_limits(mix: Mix, name: str, buying: bool) -> tuple[float, float]:
    """The sources divide both limits in their starting proportion. A start beyond a limit becomes that limit."""
    start = mix.odds[name]
    shares = (_CHEAP_REPLAY / 2 if buying else LEAST_REPLAY, MOST_REPLAY)
    least, most = (start / sum(mix.odds.values()) * share / (1 - share) for share in shares)
    return min(least, start), max(most, start)
