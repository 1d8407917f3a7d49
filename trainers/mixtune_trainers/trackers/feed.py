"""The driver's side of the trackers.

Each tracker's library runs in a process of its own (`follower`), and the driver only appends events to a local file
that those read. So no tracker can make it wait, crash it, or hold up its exit.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from mixtune.errors import UserError
from mixtune.runs.events import EVENT, Event
from mixtune.runs.folder import RunFolder
from mixtune.runs.team_secrets import redacted, tracker_environment
from mixtune_trainers.trackers.feed_files import FAREWELL_SECONDS, FeedFiles

logger = logging.getLogger(__name__)

_FAREWELL_WHEN_DOWN_SECONDS = 3
# The user's own values win. The follower retries by itself, and should learn soon that it has to.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_PROJECT": "mixtune",
}


def require_installed(names: Sequence[str]) -> None:
    if missing := [name for name in dict.fromkeys(names) if find_spec(name) is None]:
        raise UserError(
            f"trackers names {' and '.join(missing)}, which must be installed where the run starts: "
            f"pip install 'mixtune[{','.join(missing)}]'",
            "trackers",
        )


class Trackers:
    """Feeds the named trackers while it is open. With `new`, what the folder already holds belongs to no run."""

    def __init__(self, names: Sequence[str], folder: RunFolder, *, new: bool) -> None:
        self._names = list(dict.fromkeys(names))
        self._arguments = [str(folder), "new" if new else "continued"]
        self._followers: dict[str, subprocess.Popen[bytes]] = {}
        self._environments = {name: _ENVIRONMENT | tracker_environment(name) for name in self._names}
        self._told: set[str] = set()

    def __enter__(self) -> Self:
        if self._names:
            self._scratch = tempfile.TemporaryDirectory(prefix="mixtune-trackers-", ignore_cleanup_errors=True)
            self._files = FeedFiles(Path(self._scratch.name))
            self._files.events.touch()
            self._followers = {name: self._start(name) for name in self._names}
        return self

    def __exit__(self, *error: object) -> None:
        if not self._followers:
            return
        try:
            self._await_followers()
            for name, follower in self._followers.items():
                if follower.poll() != 0:
                    cause = self._trouble(name) or "it is too slow"
                    logger.warning("%s lacks the end of this run (%s). The same command sends the rest.", name, cause)
        finally:
            for follower in self._followers.values():
                if follower.poll() is None:
                    os.killpg(follower.pid, signal.SIGKILL)
                follower.wait()
            self._scratch.cleanup()

    def send(self, events: Sequence[Event]) -> None:
        """Takes events that are in the run folder, where a follower finds those that a full disk loses here."""
        if self._followers:
            with suppress(OSError), self._files.events.open("ab") as file:
                file.write(b"".join(EVENT.dump_json(event) + b"\n" for event in events))

    def warnings(self) -> list[str]:
        """One for each tracker, the first time that it is in trouble."""
        troubles = {
            name: cause for name in self._followers if name not in self._told and (cause := self._trouble(name))
        }
        self._told.update(troubles)
        return [
            f"{name} is not getting this run's metrics ({cause}). Training goes on, and they are kept for it."
            for name, cause in troubles.items()
        ]

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        module = "mixtune_trainers.trackers.follower"
        with self._files.output(name).open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", module, name, self._scratch.name, *self._arguments],
                env=self._environments[name],
                stdin=subprocess.PIPE,  # It closes when the driver ends, in whatever way.
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the driver, whose last events are still to come.
            )

    def _await_followers(self) -> None:
        began = time.monotonic()
        for follower in self._followers.values():
            if follower.stdin:
                follower.stdin.close()
        for name, follower in self._followers.items():
            while follower.poll() is None:
                patience = _FAREWELL_WHEN_DOWN_SECONDS if self._trouble(name) else FAREWELL_SECONDS
                if time.monotonic() > began + patience:
                    break
                time.sleep(0.05)

    def _trouble(self, name: str) -> str | None:
        with suppress(OSError):
            return self._files.trouble(name).read_text() or None
        if code := self._followers[name].poll():
            with suppress(OSError, IndexError):
                output = self._files.output(name).read_text(errors="replace")
                return redacted(output, self._environments[name]).strip().splitlines()[-1]
            return f"its process ended with code {code}"
        return None
