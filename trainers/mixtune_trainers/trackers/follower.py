"""The process that feeds one tracker. What it has not been handed, such as earlier drivers' events, it reads from the
run folder; so a tracker that was down, or is added on a resume, still gets the whole run.
"""

import importlib
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mixtune.runs.event_log import read_events
from mixtune.runs.events import EVENT, Event
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.team_secrets import redacted, withholds
from mixtune.spec.keys import flatten
from mixtune_trainers.trackers.feed_files import FAREWELL_SECONDS, FeedFiles
from mixtune_trainers.trackers.points import Sink, TrackedRun, TrackerPosition, advance, source_labels

_BATCH = 500
_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60.0


class Follower:
    def __init__(self, name: str, folder: RunFolder, files: FeedFiles, *, new: bool) -> None:
        self._name = name
        self._scratch = files.folder
        self._folder = folder
        self._file = folder.trackers / f"{name}.json"
        self._handed = files.events.open("rb")
        self._new = new
        self._position: TrackerPosition | None = None
        self._sink: Sink | None = None
        self._labels: dict[str, str] = {}
        self._is_behind = True

    def send_news(self) -> None:
        position = self._position = self._position or self._first_position()
        if position is None:
            return
        events = self._events_after(position.seq)
        self._is_behind = True  # until all of them have arrived
        while batch := list(itertools.islice(events, _BATCH)):
            # A run that never gets to train leaves nothing in the tracker.
            if position.step or any(event.type in ("step", "eval") for event in batch):
                self._sink = self._sink or self._opened(position)
            points, position = advance(position, batch, self._labels)
            if self._sink and points:
                self._sink.write(points)
            self._save(position)
        self._is_behind = False

    def close(self) -> None:
        if self._sink and self._position:
            self._sink.close(self._position.ending or "stopped")

    def _first_position(self) -> TrackerPosition | None:
        if not self._new and self._file.exists():
            return TrackerPosition.model_validate_json(self._file.read_bytes())
        position = TrackerPosition()
        if self._new:
            if not (first := next(self._handed_events(), None)):
                return None
            position.seq = first.seq - 1
        self._save(position)
        return position

    def _save(self, position: TrackerPosition) -> None:
        self._position = position
        self._file.write_bytes(position.model_dump_json().encode())

    def _events_after(self, seq: int) -> Iterator[Event]:
        try:
            handed = [event for event in self._handed_events() if event.seq > seq]
        except ValueError:  # a line that a full disk cut short
            return read_events(self._folder, seq)
        is_whole = all(event.seq == seq + number for number, event in enumerate(handed, 1))
        return iter(handed) if is_whole and not self._is_behind else read_events(self._folder, seq)

    def _handed_events(self) -> Iterator[Event]:
        while (line := self._handed.readline()).endswith(b"\n"):
            yield EVENT.validate_json(line)
        self._handed.seek(-len(line), os.SEEK_CUR)

    def _opened(self, position: TrackerPosition) -> Sink:
        spec = self._folder.read_spec()
        self._labels = source_labels([source.name for source in spec.sources])
        settings = flatten(spec.model_dump(mode="json", exclude_none=True))
        # The service calls every run's folder `run`, inside one that is named for the job.
        place = self._folder.location
        name = spec.name or (place.parent if place.name == "run" else place).name
        if withholds(self._name):
            # The libraries also look for keys in the home folder. The storage has found its own there by now.
            os.environ["HOME"] = os.environ["XDG_CONFIG_HOME"] = str(self._scratch)
        module = importlib.import_module(f"mixtune_trainers.trackers.{self._name}_sink")
        open_sink: type[Sink] = getattr(module, f"{self._name.capitalize()}Sink")
        return open_sink(TrackedRun(position.run_id, name, self._folder, settings))


def follow(follower: Follower, trouble: Path, ended: threading.Event) -> bool:
    """Returns whether the tracker has everything."""
    pause = _PAUSE_SECONDS
    while True:
        is_last = ended.is_set()
        try:
            follower.send_news()
            if is_last:
                follower.close()
        except Exception as error:
            cause = " ".join(redacted(str(error), os.environ).split())[:300].rstrip(".") or type(error).__name__
            with suppress(OSError):
                trouble.write_text(cause)
            if is_last:
                return False
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        else:
            trouble.unlink(missing_ok=True)
            if is_last:
                return True
            pause = _PAUSE_SECONDS
        ended.wait(pause)


def _await_driver(ended: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    ended.set()
    time.sleep(FAREWELL_SECONDS + 5)
    os.killpg(os.getpid(), signal.SIGKILL)  # The driver would have done it by now, so it has died.


def main() -> None:
    # Ray stops a job by signalling all of its processes, and the driver's last events are still to come.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    name, scratch, folder, kind = sys.argv[1:]
    files, ended = FeedFiles(Path(scratch)), threading.Event()
    threading.Thread(target=_await_driver, args=(ended,), daemon=True).start()
    follower = Follower(name, RunFolder(Location(folder)), files, new=kind == "new")
    sys.exit(0 if follow(follower, files.trouble(name), ended) else 1)


if __name__ == "__main__":
    main()
