"""Where a run's time went, read from its events. Pure."""

import itertools
from collections.abc import Iterable, Iterator

from mixtune.runs.events import Event, StatusEvent, StepEvent
from mixtune_trainers.phases import RunPhase

FIRST_WORDS = "checking the model and the data."
"""The reason in each command's first event."""
_NOT_COUNTED = ("waiting", "succeeded", "failed", "stopped")
_COMPUTING = tuple(f"{phase.doing}." for phase in (RunPhase.SCORING, RunPhase.WRITING))


def _begins_command(event: Event | None) -> bool:
    return isinstance(event, StatusEvent) and event.reason == FIRST_WORDS


def of_last_command(events: Iterable[Event]) -> list[Event]:
    own: list[Event] = []
    for event in events:
        if _begins_command(event):
            own.clear()
        own.append(event)
    return own


def _stretches(events: Iterable[Event], now: float) -> Iterator[tuple[StatusEvent, float]]:
    """The seconds from each event to the next, with the status that held. A driver that died leaves a gap."""
    status = None
    for event, following in itertools.pairwise([*events, None]):
        assert event is not None
        if isinstance(event, StatusEvent):
            status = event
        if status and not _begins_command(following):
            yield status, max((following.time if following else now) - event.time, 0)


def seconds_used(events: Iterable[Event], now: float) -> float:
    """Of `compute.max_hours`."""
    return sum(seconds for status, seconds in _stretches(events, now) if status.status not in _NOT_COUNTED)


def seconds_computing_or_waiting(events: Iterable[Event], now: float) -> float:
    """What is left of a command's time beside these does not grow with the run's length."""
    total, is_computing = 0.0, False
    for status, seconds in _stretches(events, now):
        # A long phase repeats its status with other words, and nothing but training follows the first that computes.
        is_computing = status.status == "running" or (
            status.status == "starting" and (is_computing or status.reason in _COMPUTING)
        )
        is_long_with_data = status.status == "preparing" and not _begins_command(status)
        total += seconds * (is_computing or is_long_with_data or status.status in ("waiting", "restarting"))
    return total


def tokens_per_second(events: Iterable[Event]) -> float | None:
    """Of the last workers that trained. Their first step, which warms up, counts only if it is their only one."""
    starts: list[list[StepEvent]] = [[]]
    for event in events:
        if isinstance(event, StepEvent):
            starts[-1].append(event)
        elif isinstance(event, StatusEvent) and event.status == "running":
            starts.append([])
    steps = next((steps[1:] or steps for steps in reversed(starts) if steps), [])
    seconds = sum(step.seconds for step in steps)
    return sum(step.tokens for step in steps) / seconds if seconds else None
