"""Where the driver's events go: to the run folder, and to whoever watches."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from mixtune.runs.event_log import EventLog
from mixtune.runs.events import Event, NoticeEvent, StatusEvent, StepEvent

_PACE_STEPS = 50


class Journal:
    def __init__(
        self,
        log: EventLog,
        show: Callable[[Event], None],
        warnings: Callable[[], list[str]] = list,
        earlier: Iterable[Event] = (),
    ) -> None:
        """`warnings` is asked after each step for what has gone wrong beside the training."""
        self._warnings = warnings
        self._log = log
        self._show = show
        self._steps: deque[StepEvent] = deque(maxlen=_PACE_STEPS)
        self._said = {event.message for event in earlier if isinstance(event, NoticeEvent)}
        self._status: StatusEvent | None = None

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
            self._status = event
        self._show(self._log.append(event))
        if isinstance(event, StepEvent):
            for message in self._warnings():
                self.warn(message)

    def warn(self, message: str) -> None:
        self.notice(NoticeEvent(message=message))

    def notice(self, event: NoticeEvent) -> None:
        """Says it once, however often the run restarts or resumes."""
        if event.message not in self._said:
            self._said.add(event.message)
            self.emit(event)

    def still(self, news: str) -> None:
        """Shows that a long phase is alive."""
        if self._status and self._status.status == "running":
            self.emit(NoticeEvent(level="info", message=news.capitalize()))
        elif self._status and self._status.status not in ("succeeded", "failed", "stopped"):
            self.emit(self._status.model_copy(update={"reason": news}))

    def end(self, event: StatusEvent) -> None:
        """The command itself says how the run ended, so this is not shown."""
        self._status = event
        self._log.append(event)
        self._log.join_segments()

    def flush(self) -> None:
        self._log.flush()

    def _eta(self, event: StepEvent) -> float | None:
        """From the pace of the recent steps, with the evaluations and saves between them."""
        if not self._steps:
            return event.seconds * event.step * (1 - event.progress) / event.progress if event.progress else None
        gained = event.progress - self._steps[0].progress
        return (event.time - self._steps[0].time) * (1 - event.progress) / gained if gained > 0 else None
