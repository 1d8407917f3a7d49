"""From measured forgetting to a factor on the learning rate and a share of replay. Pure.

The rate causes damage, at once, so it follows how fast the loss is rising: it is the highest at which the rise stays
within the aim. Replay repairs damage, slowly, so its share follows how far the loss will have risen. A rate that was
cut for as long as the rise stayed high would stop the training, and with it the repair.

Adam's first step moves every weight by the whole rate, before anything has been measured. The loss jumps, and within
some dozen steps replay takes most of that back. So a replayed source is forgiven its jump, by less with every step.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from mixtune.runs.events import Rise
from mixtune_trainers.budget.trend import Trend

AIM = 0.7
"""Of the budget. The rest is a margin, because the rows that judge are not the rows that steer."""
_MOMENTUM, _LARGEST_JUMP = 1.4, 3.0
"""The jump goes on growing for a few steps, to this many times its first size. At most so many budgets are forgiven."""
_REPAIRED = 0.55
"""Of what is forgiven: the room that its repair leaves for new steps."""
_GRACE_STEPS, _GRACE_SHARE = 100, 0.7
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
    grace: float = 0
    """See `grace_left`."""


def grace_left(step: int, progress: float) -> float:
    """From 1 at the start to 0, once the jump of the first steps should have been repaired."""
    return max(0.0, 1 - max(step / _GRACE_STEPS, progress / _GRACE_SHARE))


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
    jumps: dict[str, float] = Field(default_factory=dict)
    """Of each replayed source, in budgets."""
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

    jumps = controls.jumps if controls.trends else {name: _jump(trends[name]) for name in mix.replay}
    outlooks = {name: _Outlook.of(trend, clock, jumps.get(name, 0) * clock.grace) for name, trend in trends.items()}
    bearable = min(outlook.factor(controls.factor) for outlook in outlooks.values())
    factor = max(min(bearable, controls.factor * (1 + controls.climb), 1.0), LEAST_FACTOR)
    cut = factor < controls.factor

    least = 0 if clock.warming else -_LARGEST_MOVE
    pressures = {name: max(outlook.pressure(factor), least) for name, outlook in outlooks.items()}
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
        jumps=jumps,
        past=clock.past,
        exposure=exposure,
    )


def _jump(first: Trend) -> float:
    return min(max(first.rise, 0) * _MOMENTUM, _LARGEST_JUMP)


class _Outlook(NamedTuple):
    """One source's trend against what it is allowed now."""

    trend: Trend
    forgiven: float
    horizon: float
    """The scheduled exposure over which the slope is trusted."""
    least_room: float

    @classmethod
    def of(cls, trend: Trend, clock: Clock, forgiven: float) -> Self:
        horizon = min(clock.ahead, _FORESIGHT * clock.past)
        least_room = _LEAST_ROOM * clock.ahead / (clock.past + clock.ahead)
        return cls(trend, forgiven, horizon, least_room)

    def factor(self, now: float) -> float:
        """It falls if even the hopeful slope would pass the aim, rises if even the fearful one would not, or stays."""
        room = max(AIM - self.trend.rise, self.least_room + _REPAIRED * self.forgiven)
        paces = [slope * self.horizon for slope in self.trend.slopes]
        most, least = (math.sqrt(room / pace) if pace else math.inf for pace in paces)
        hidden = self.forgiven and self.trend.rise > AIM  # The jump's repair masks what the steps do meanwhile.
        return min(now if hidden else max(now, least), most)

    def pressure(self, factor: float) -> float:
        """How far the rise will be above the aim or, negative, below it."""
        coming = self.trend.slopes[0] * factor**2 * self.horizon - _REPAIRED * self.forgiven
        return min(round(self.trend.rise + max(coming, 0) - self.forgiven - AIM, 9), _LARGEST_MOVE)


def _odds_limits(mix: Mix, name: str, buying: bool) -> tuple[float, float]:
    """The sources divide both limits in their starting proportion. A start beyond a limit becomes that limit."""
    start = mix.odds[name]
    shares = (_CHEAP_REPLAY / 2 if buying else LEAST_REPLAY, MOST_REPLAY)
    least, most = (start / sum(mix.odds.values()) * share / (1 - share) for share in shares)
    return min(least, start), max(most, start)
