"""One group of workers, from its start until it finishes, fails, or is told to save and stop."""

import json
import os
import signal
import time
from dataclasses import dataclass

from mixtune.cluster.state import draining_nodes
from mixtune.runs.events import EvalEvent, MixEvent, NoticeEvent, StatusEvent, StepEvent
from mixtune_data.feeder import Feeder
from mixtune_data.prepare import DataPlan
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.fit import Fit
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.driver.placement import Placement
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.link import Link
from mixtune_trainers.training.messages import Assignment, Failure, Joined, Loaded, RowLosses, ShardSaved
from mixtune_trainers.training.state import finite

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
        self,
        assignment: Assignment,
        placement: Placement,
        checkpointer: Checkpointer,
        journal: Journal,
        signals: Signals,
    ) -> None:
        self._assignment = assignment
        self._placement = placement
        self._checkpointer = checkpointer
        self._journal = journal
        self._signals = signals
        self._link = Link()
        self._workers: list[Joined] = []
        self._failures: list[Failure] = []
        self._interruption: str | None = None
        self._loaded = False
        self._stepped = False
        self._last_report = time.monotonic()
        self._longest_silence = 0.0

    def run(self, plan: DataPlan) -> Outcome:
        assignment, layout = self._assignment, self._assignment.layout
        position, weight_changes = assignment.state.position, assignment.state.weight_changes
        feeder = Feeder.start(
            plan, assignment.folder, position, layout.data_ranks, layout.micro_batch_tokens, weight_changes
        )
        fit = Fit(assignment, self._placement.need, feeder, self._link)
        try:
            fit.start()
            with self._signals.deferred():
                self._follow(fit)
        finally:
            self._placement.release()
            self._link.kill_workers()
            self._link.close()
            feeder.stop()
        return Outcome(self._failure(fit.error), self._interruption)

    def _follow(self, fit: Fit) -> None:
        watched = time.monotonic()
        while fit.is_alive():
            self._receive(_POLL_SECONDS)
            if self._signals.received:
                if not self._loaded:
                    return
                by_hand = self._signals.received == signal.SIGINT
                self._interrupt("Asked to stop; a second Ctrl-C exits at once." if by_hand else "Asked to stop.")
            if self._loaded and time.monotonic() - watched > _WATCH_SECONDS:
                watched = time.monotonic()
                self._watch_for_silence()
                self._watch_cluster()
        self._receive(0)

    def _receive(self, seconds: float) -> None:
        reports = self._link.take(seconds)
        if reports and self._loaded:
            self._longest_silence = max(self._longest_silence, time.monotonic() - self._last_report)
        for report in reports:
            self._handle(report)
            self._last_report = time.monotonic()

    def _handle(self, report: object) -> None:
        assignment, workers = self._assignment, self._assignment.layout.workers
        match report:
            case StepEvent():
                self._stepped = True
                self._journal.emit(report)
            case EvalEvent() | MixEvent() | NoticeEvent():
                self._journal.emit(report)
            case Joined():
                self._workers.append(report)
            case Loaded():
                self._loaded = True
                step, total = assignment.state.step, assignment.total_steps
                self._journal.emit(StatusEvent(status="running", step=step, total_steps=total, workers=workers))
                self._placement.want_more(workers)
            case RowLosses():
                losses = {name: list(map(finite, values)) for name, values in report.losses.items()}
                assignment.folder.row_losses(report.step).write_bytes(json.dumps(losses).encode())
            case ShardSaved():
                # Events are stored first: a resumed run never tells of the steps before its checkpoint again.
                if event := self._checkpointer.add(report, workers, before_commit=self._journal.flush):
                    self._journal.emit(event)
            case Failure():
                self._failures.append(report)

    def _watch_for_silence(self) -> None:
        least = float(os.environ.get("MIXTUNE_STALL_SECONDS", 600))
        # A first step may compile, and nothing is known yet about how long steps take.
        limit = max(least * (1 if self._stepped else 6), 5 * self._longest_silence)
        if time.monotonic() - self._last_report > limit and not self._failures:
            message = f"The workers hung: nothing happened for {limit:.0f} s (the limit is MIXTUNE_STALL_SECONDS)."
            self._failures.append(Failure("other", message))
            self._link.kill_workers()

    def _watch_cluster(self) -> None:
        draining = draining_nodes()
        deadlines = [draining[worker.node] for worker in self._workers if worker.node in draining]
        needed = self._journal.step_seconds + self._checkpointer.last_save_seconds
        if deadlines and all(deadline is None or time.time() + needed < deadline for deadline in deadlines):
            self._interrupt("A node is being drained.")
        elif self._stepped and self._placement.can_grow():
            self._interrupt("There is room for more workers.")

    def _interrupt(self, reason: str) -> None:
        if self._interruption is None:
            self._interruption = reason
            self._link.publish("stop", True)
            self._journal.emit(NoticeEvent(level="info", message=f"{reason} Saving after this step."))

    def _failure(self, error: Exception | None) -> Failure | None:
        """One worker's failure breaks the others' collectives, so the gravest and earliest is the cause."""
        if error is not None and len(self._failures) < self._assignment.layout.workers:
            if "running low on memory" in str(error):
                self._failures.append(Failure("memory", "Ray ended a worker, because its node ran out of memory."))
            lost = "A worker or its node was lost." if self._workers else "The workers could not be started."
            self._failures.append(Failure("other", lost, details=str(error)))
        return min(self._failures, key=lambda failure: _GRAVEST_FIRST.index(failure.kind), default=None)
