"""`compute.max_hours`, as the driver keeps it. The workers' side is `training/deadline.py`."""

import time

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune_trainers.driver.clock import seconds_used
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.training.deadline import OUT_OF_TIME
from mixtune_trainers.training.state import TrainerState

_EXPORT_SHARE, _EXPORT_SECONDS = 0.05, 300  # Kept for the last save, the model and the report.


def deadline(spec: JobSpec, folder: RunFolder, journal: Journal) -> float | None:
    """When the workers should be done."""
    if spec.compute.max_hours is None:
        return None
    journal.flush()
    now, allowed = time.time(), 3600 * spec.compute.max_hours
    return now + allowed - seconds_used(read_events(folder), now) - min(_EXPORT_SHARE * allowed, _EXPORT_SECONDS)


def has_more_time(state: TrainerState, due: float | None) -> bool:
    """Whether the limit ended the run, and has been raised since."""
    return state.stop_reason == OUT_OF_TIME and (due is None or due > time.time())


def cut_short(summary: Summary) -> str | None:
    if summary.stop_reason != OUT_OF_TIME:
        return None
    return f"compute.max_hours ended the run at step {summary.steps:,}. With a higher one, it goes on from there."
