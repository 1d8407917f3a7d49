"""Follows one group of workers until it finishes, fails, hangs, or is told to save and stop."""

import signal
import time
from dataclasses import dataclass
from typing import Literal

from mixtune.runs.events import EvalEvent, MixEvent, NoticeEvent, StatusEvent, StepEvent
from mixtune_trainers.answers.stored import Answers, write_answers
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.driver.launcher import Workers
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.driver.watchdog import Watchdog
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.report.rows import write_values
from mixtune_trainers.training.messages import Assignment, Entered, Evaluated, Failure, Joined, ShardSaved

_POLL_SECONDS = 0.5
_WATCH_SECONDS = 1.0
_GRAVEST_FIRST = ("user", "fatal", "memory", "other", "contact")


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None
    interruption: str | None
    """Why the workers were told to save and stop."""


class Attempt:
    def __init__(
        self, assignment: Assignment, checkpointer: Checkpointer, journal: Journal, signals: Signals, watchdog: Watchdog
    ) -> None:
        self._assignment = assignment
        self._checkpointer = checkpointer
        self._journal = journal
        self._signals = signals
        self._watchdog = watchdog
        self._nodes: set[str] = set()
        self._phases = dict.fromkeys(range(assignment.layout.workers), RunPhase.LAUNCHING)
        self._phase = RunPhase.LAUNCHING
        """Of the worker that is furthest behind."""
        self._failures: list[Failure] = []
        self._answers: Answers | None = None
        self._interruption: str | None = None
        self._last_message = time.monotonic()
        self._longest_silence = 0.0

    @property
    def _running(self) -> bool:
        return self._phase in (RunPhase.FIRST_STEP, RunPhase.TRAINING)

    def follow(self, workers: Workers) -> Outcome:
        try:
            with self._signals.deferred():
                self._follow(workers)
            return Outcome(self._failure(workers.error()), self._interruption)
        finally:
            workers.close()

    def _follow(self, workers: Workers) -> None:
        watched = time.monotonic()
        while workers.is_alive():
            self._receive(workers.receive(_POLL_SECONDS))
            self._watchdog.feed()
            if self._is_hung() or (self._signals.received and not self._running):
                return
            if self._signals.received:
                by_hand = self._signals.received == signal.SIGINT
                self._interrupt(
                    workers, "Asked to stop; a second Ctrl-C exits at once." if by_hand else "Asked to stop."
                )
            if self._running and time.monotonic() - watched > _WATCH_SECONDS:
                watched, needed = time.monotonic(), self._journal.step_seconds + self._checkpointer.last_save_seconds
                if reason := workers.reason_to_move(self._nodes, needed, may_grow=self._phase is RunPhase.TRAINING):
                    self._interrupt(workers, reason)
        self._receive(workers.receive(0))

    def _receive(self, messages: list[object]) -> None:
        if messages and self._running:
            self._longest_silence = max(self._longest_silence, time.monotonic() - self._last_message)
        for message in messages:
            self._handle(message)
            self._last_message = time.monotonic()

    def _handle(self, message: object) -> None:
        match message:
            case StepEvent():
                self._phases = dict.fromkeys(self._phases, RunPhase.TRAINING)
                self._enter(RunPhase.TRAINING)
                self._journal.emit(message)
            case EvalEvent() | MixEvent():
                self._journal.emit(message)
            case NoticeEvent():
                self._journal.notice(message)
            case Joined():
                self._nodes.add(message.node)
            case Entered() if self._phase is not RunPhase.TRAINING:
                self._phases[message.rank] = message.phase
                self._enter(min(self._phases.values(), key=list(RunPhase).index))
            case Evaluated():
                write_values(self._assignment.folder, message.step, message.values)
            case Answers():
                self._answers = message
            case ShardSaved():
                # Events are stored first: a resumed run never tells of the steps before its checkpoint again.
                if event := self._checkpointer.add(message, len(self._phases), before_commit=self._journal.flush):
                    self._journal.emit(event)
            case Failure():
                self._failures.append(message)
        # Answers wait for their checkpoint, whose last part may come after them.
        if self._answers and self._answers.step <= self._checkpointer.last_saved_step:
            write_answers(self._assignment.folder, self._answers)
            self._answers = None

    def _enter(self, phase: RunPhase) -> None:
        if phase is self._phase:
            return
        was_running, self._phase = self._running, phase
        self._watchdog.enter(phase)
        if not self._running:
            self._journal.emit(StatusEvent(status="starting", reason=f"{phase.doing}.", workers=len(self._phases)))
        elif not was_running:
            step, total = self._assignment.state.step, self._assignment.total_steps
            self._journal.emit(StatusEvent(status="running", step=step, total_steps=total, workers=len(self._phases)))

    def _is_hung(self) -> bool:
        limit = max(self._phase.limit, 5 * self._longest_silence)
        if hung := time.monotonic() - self._last_message > limit:
            # Ray Train cannot call off a start, so another would wait for the resources of this one.
            kind: Literal["fatal", "other"] = "fatal" if self._phase is RunPhase.LAUNCHING else "other"
            self._failures.append(Failure(kind, self._phase.stalled(limit)))
        return hung

    def _interrupt(self, workers: Workers, reason: str) -> None:
        if self._interruption is None:
            self._interruption = reason
            workers.request_stop()
            self._journal.emit(NoticeEvent(level="info", message=f"{reason} Saving after this step."))

    def _failure(self, error: str | None) -> Failure | None:
        """One worker's failure breaks the others' collectives, so the gravest and earliest is the cause."""
        if error is not None and len(self._failures) < len(self._phases):
            if "running low on memory" in error:
                self._failures.append(Failure("memory", "Ray ended a worker, because its node ran out of memory."))
            lost = "A worker or its node was lost." if self._nodes else "The workers could not be started."
            self._failures.append(Failure("other", lost, details=error))
        return min(self._failures, key=lambda failure: _GRAVEST_FIRST.index(failure.kind), default=None)
