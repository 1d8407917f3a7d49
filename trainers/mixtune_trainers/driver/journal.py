"""Where the driver's events go: to the run folder, and to whoever watches."""

import time
from collections import deque
from collections.abc import Callable

from mixtune.runs.event_log import EventLog
from mixtune.runs.events import Event, NoticeEvent, StepEvent

_PACE_STEPS = 50


class Journal:
    def __init__(self, log: EventLog, show: Callable[[Event], None], warnings: Callable[[], list[str]] = list) -> None:
        """`warnings` is asked after each step for what has gone wrong beside the training."""
        self._warnings = warnings
        self._log = log
        self._show = show
        self._steps: deque[StepEvent] = deque(maxlen=_PACE_STEPS)
        self._said: set[str] = set()

    @property
    def step_seconds(self) -> float:
        return self._steps[-1].seconds if self._steps else 0

    def emit(self, event: Event) -> None:
        if isinstance(event, StepEvent):
            event.time = time.time()
            event.eta_seconds = self._eta(event)
            self._steps.append(event)
        elif event.type == "status":
            self._steps.clear()
        self._show(self._log.append(event))
        if isinstance(event, StepEvent):
            for message in self._warnings():
                self.warn(message)

    def warn(self, message: str) -> None:
        """Says it once, however often the workers restart."""
        if message not in self._said:
            self._said.add(message)
            self.emit(NoticeEvent(message=message))

    def flush(self) -> None:
        self._log.flush()

    def _eta(self, event: StepEvent) -> float | None:
        """From the pace of the recent steps, with the evaluations and saves between them."""
        if not self._steps:
            return event.seconds * event.step * (1 - event.progress) / event.progress if event.progress else None
        gained = event.progress - self._steps[0].progress
        return (event.time - self._steps[0].time) * (1 - event.progress) / gained if gained > 0 else None
