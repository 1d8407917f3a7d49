"""Ctrl-C and SIGTERM. While workers train they ask for a save; at any other time there is nothing to lose."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False
        self.install()

    def install(self) -> None:
        """Call again after `ray.init`, which puts in its own handler."""
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    @property
    def exit_code(self) -> int:
        return 128 + (self.received or signal.SIGINT)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, a signal only sets `received`."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            if not self._deferred:
                raise KeyboardInterrupt  # The one exception that also ends a blocking call into Ray.
        elif number == signal.SIGINT:
            # Ray ends the workers of a driver that is gone, and an embedded Ray ends itself.
            os.write(2, b"\x1b[?25h\n" * os.isatty(2) + b"Stopped at once. The last checkpoint is whole.\n")
            os._exit(128 + number)
