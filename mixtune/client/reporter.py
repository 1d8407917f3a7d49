"""Internal: pushes a run's stored events to the service. Training never waits for it, and never fails because of it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

import httpx2

from mixtune.runs.events import Event

logger = logging.getLogger(__name__)

_BATCH = 200
# The service reads from the run folder whatever it did not get.
_MOST_WAITING = 10_000
_RETRY_SECONDS = 2.0
_FAREWELL_SECONDS = 5.0


class ReportThread(threading.Thread):
    """Calls `work` when woken or after `seconds`, and once more when closed. `finish` follows the last call."""

    def __init__(self, work: Callable[[], None], seconds: float, finish: Callable[[], None]) -> None:
        super().__init__(name="reporter", daemon=True)
        self._work, self._seconds, self._finish = work, seconds, finish
        self._woken = threading.Event()
        self.closing = False

    def run(self) -> None:
        last_round = False
        while not last_round:
            self._woken.wait(self._seconds)
            self._woken.clear()
            last_round = self.closing
            self._work()
        self._finish()

    def wake(self) -> None:
        self._woken.set()

    def close(self, patience_seconds: float) -> None:
        self.closing = True
        self.wake()
        self.join(patience_seconds)


class Reporter:
    def __init__(self, url: str, token: str) -> None:
        self._http = httpx2.Client(headers={"Authorization": f"Bearer {token}"}, timeout=10)
        self._url = url
        self._waiting: deque[Event] = deque()
        self._thread = ReportThread(self._push_all, _RETRY_SECONDS, self._http.close)
        self._reachable = True

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.close(_FAREWELL_SECONDS)

    def send(self, events: Sequence[Event]) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.extend(events)
            self._thread.wake()

    def _push_all(self) -> None:
        while self._waiting and self._push_some():
            pass

    def _push_some(self) -> bool:
        events = [self._waiting[index] for index in range(min(_BATCH, len(self._waiting)))]
        try:
            body = {"events": [event.model_dump(mode="json") for event in events]}
            self._http.post(self._url, json=body).raise_for_status()
        except httpx2.HTTPError as error:
            if self._reachable:
                logger.warning("The service did not take this run's events (%s). Training goes on.", error)
            self._reachable = False
            return False
        self._reachable = True
        for _ in events:
            self._waiting.popleft()
        return True
