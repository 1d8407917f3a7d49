"""What a tracker's module provides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mixtune.runs.folder import RunFolder
from mixtune_trainers.trackers.points import Ending, Point


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same for every driver of this run."""
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    """By keys such as `train.steps`."""


class Sink(Protocol):
    """Making one opens the tracker's run, or goes on with it. Any call may fail, and is then repeated."""

    def __init__(self, run: TrackedRun) -> None: ...

    def write(self, points: Sequence[Point]) -> None: ...

    def close(self, ending: Ending) -> None: ...
