"""The driver's frame: claim the folder, run, and leave a true last event and summary however the run ends."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mixtune.cluster.connection import Connection
from mixtune.errors import RunError, UserError
from mixtune.runs.claim import claimed
from mixtune.runs.event_log import EventLog
from mixtune.runs.events import Event, StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.driver.resume import write_origin
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.driver.start import Resume, check_folder, decide
from mixtune_trainers.driver.working_dir import check_places, staged
from mixtune_trainers.imports import heavy_imports
from mixtune_trainers.trackers.feed import Trackers, require_installed


@dataclass(frozen=True)
class Watchers:
    show: Callable[[Event], None]
    """Gets each event as it happens."""
    stored: Callable[[Sequence[Event]], None]
    """Gets events once they are in the run folder."""
    activity: Callable[[str], None]
    """Gets passing news that is no event."""
    say: Callable[[str], None]
    """Gets what must be said before the folder is ours to write in."""


def train(given: JobSpec, folder: RunFolder, resume: Resume, watchers: Watchers, signals: Signals) -> Summary:
    """Runs the job to its end. A signal ends it with `KeyboardInterrupt`, after saving."""
    require_installed(given.trackers)
    check_places(given, folder)
    check_folder(folder, resume)
    with Connection(given.compute.max_workers) as connection, claimed(folder, watchers.say, _leave_at_once):
        start = decide(given, folder)
        trackers = Trackers(start.spec.trackers, folder, new=start.new)
        if start.finished:
            watchers.say("This run has already finished. Nothing was changed.")
            with trackers:  # They are sent what they lack.
                return start.finished
        if not folder.origin_file.exists():
            write_origin(folder, start.origin)
        start = replace(start, spec=staged(start.spec, folder, new=start.new))

        # Imported only now: a wrong command fails sooner, and Ray reads its settings as it is imported.
        with heavy_imports():
            from mixtune_trainers.driver.run import Run

            if connection.embedded:  # It takes seconds to come up.
                import transformers.modeling_utils  # noqa: F401

        def connect() -> None:
            connection.connect()
            signals.install()

        def stored(events: Sequence[Event]) -> None:
            watchers.stored(events)
            trackers.send(events)

        with trackers, EventLog(folder, stored) as log:
            journal = Journal(log, watchers.show, trackers.warnings)
            run = Run(start, folder, journal, signals)
            try:
                summary = run.execute(connect, watchers.activity)
            except (Exception, KeyboardInterrupt) as error:
                with signals.deferred(), suppress(OSError):
                    summary = run.summary(_ending(error))
                    _close(folder if run.begun else None, summary, log, user_error=isinstance(error, UserError))
                raise
            with signals.deferred():
                _close(folder, summary, log, user_error=False)
            return summary


def _ending(error: BaseException) -> Summary:
    if isinstance(error, KeyboardInterrupt):
        return Summary(status="stopped", stop_reason="signal")
    message = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
    return Summary(status="failed", stop_reason="error", error=message)


def _close(folder: RunFolder | None, summary: Summary, log: EventLog, *, user_error: bool) -> None:
    """The summary comes first, so that whoever sees the last event can read it."""
    if folder:
        folder.write_summary(summary)
    reason = summary.error or summary.missed_budget
    log.append(StatusEvent(status=summary.status, reason=reason, step=summary.steps, user_error=user_error))
    log.join_segments()


def _leave_at_once() -> None:
    print("Error: Another driver took over the run folder while this one was stalled.", file=sys.stderr, flush=True)
    os._exit(1)
