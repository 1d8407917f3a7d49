"""Says that a long phase is alive, and ends the driver when its own work stalls."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from mixtune.errors import RunError
from mixtune_trainers.phases import ProgressMeter, RunPhase, stall_seconds

_ALIVE_SECONDS = 60
_GRACE_SECONDS = 60


class Watchdog:
    """Use it on the main thread. A stall arrives there as `KeyboardInterrupt`, which `explain` turns into the cause."""

    def __init__(self, on_alive: Callable[[str], None]) -> None:
        self.on_alive = on_alive
        self._stall: RunError | None = None
        self._news = ""
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self.enter(RunPhase.FINDING)

    def __enter__(self) -> Self:
        # `KeyboardInterrupt` is the one exception that also ends a blocking call into Ray.
        self._handler: Any = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._ended.set()
        self._thread.join()
        signal.signal(signal.SIGUSR1, self._handler)
        if error is not None and (cause := self.explain(error)) is not error:
            raise cause from None

    def enter(self, phase: RunPhase) -> None:
        self._entered = self._fed = self._said = time.monotonic()
        self._phase = phase

    def feed(self) -> None:
        self._fed = time.monotonic()

    def hear(self, phase: RunPhase, news: str) -> None:
        """The same news again is no progress."""
        if phase is not self._phase:
            self.enter(phase)
        if news != self._news:
            self._news = news
            self.feed()

    def explain(self, error: BaseException) -> BaseException:
        return self._stall if self._stall and isinstance(error, KeyboardInterrupt) else error

    def _watch(self) -> None:
        meter = ProgressMeter()
        while not self._ended.wait(min(stall_seconds() / 4, 5)):
            now, phase = time.monotonic(), self._phase
            # A wait polls, which is no progress.
            if meter.has_progressed() and phase not in (RunPhase.QUEUEING, RunPhase.AWAITING_ROWS):
                self.feed()
            if now - self._fed > phase.limit:
                return self._end(phase)
            if now - self._said >= max(_ALIVE_SECONDS, (now - self._entered) / 5) and phase is not RunPhase.TRAINING:
                self._said = now
                self.on_alive(f"still {phase.doing}, for {(now - self._entered) / 60:.0f} min now.")
        return None

    def _end(self, phase: RunPhase) -> None:
        self._stall = RunError(phase.stalled(phase.limit))
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
        if not self._ended.wait(_GRACE_SECONDS):  # No signal ends a read from a dead network disk.
            os.write(2, f"Error: {self._stall}\n".encode())
            os._exit(1)
