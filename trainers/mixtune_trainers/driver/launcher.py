"""What the driver needs of whatever starts its workers."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Protocol

from mixtune.runs.folder import RunFolder
from mixtune_data.plan import DataPlan
from mixtune_data.streams import Stream
from mixtune_trainers.sizing.layout import Devices
from mixtune_trainers.training.messages import Assignment


class Workers(Protocol):
    """One group of processes, each running a `Trainer`."""

    def receive(self, seconds: float) -> list[object]:
        """The messages that came since the last call, waiting up to `seconds` for the first."""

    def is_alive(self) -> bool: ...

    def error(self) -> str | None:
        """Once they have ended, why, if not in good order."""

    def reason_to_move(self, nodes: Collection[str], seconds_to_save: float, *, may_grow: bool) -> str | None:
        """Why they should save and start again elsewhere."""

    def request_stop(self) -> None: ...

    def close(self) -> None:
        """Ends them, even while they hang."""


class Launcher(Protocol):
    stream: Stream | None
    """What tokenises the sources, if not Ray Data."""

    def serving(self, folder: RunFolder, warn: Callable[[str], None]) -> AbstractContextManager[None]:
        """Around all of a run's work on the cluster."""

    def wait(self, on_wait: Callable[[str], None]) -> int:
        """Returns how many workers to start, once the minimum is free."""

    def devices(self, workers: int) -> Devices: ...

    def launch(self, assignment: Assignment, plan: DataPlan) -> Workers: ...
