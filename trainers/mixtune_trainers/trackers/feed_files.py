"""The local files through which the driver and the trackers' processes talk."""

from dataclasses import dataclass
from pathlib import Path

FAREWELL_SECONDS = 30
"""How long a tracker may take over the last events, once the run has ended."""


@dataclass(frozen=True)
class FeedFiles:
    folder: Path

    @property
    def events(self) -> Path:
        """This driver's events, as JSON Lines."""
        return self.folder / "events.jsonl"

    def trouble(self, tracker: str) -> Path:
        """Why the last try failed. It exists until one succeeds."""
        return self.folder / f"{tracker}.trouble"

    def output(self, tracker: str) -> Path:
        return self.folder / f"{tracker}.log"
