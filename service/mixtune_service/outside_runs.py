"""Jobs that stand for runs which the service did not start. It knows of them only what they report.

It never reads their folders: a caller names those, and may have no right to what is there.
"""

import hashlib
import time
from dataclasses import replace

from mixtune.client.objects import JobStatus
from mixtune.client.outside import RunReport, is_ending
from mixtune.runs.events import StatusEvent
from mixtune.spec.job import stored_spec
from mixtune_service.reasons import one_line
from mixtune_service.store.records import FINISHED, Caller, JobRecord, new_id
from mixtune_service.store.store import Store

SILENCE_SECONDS = 300
SILENT = "Its run has stopped reporting. If it has died, the same command goes on from its last checkpoint."
_STOPPED = "Its run was stopped. The same command goes on with it."


def accept(report: RunReport, caller: Caller, store: Store) -> JobRecord:
    """One run is one job, however often it is submitted."""
    spec, now = stored_spec(report.spec).given(), time.time()
    # The time of the first event tells a run from an earlier one that was deleted from the same folder.
    identity = "run:" + hashlib.sha256(f"{report.began_at!r} {report.output}".encode()).hexdigest()
    new = JobRecord(
        new_id("job"),
        caller.team,
        spec,
        created_by=caller.name,
        idempotency_key=identity,
        status="starting",
        output=report.output,
        heard_at=now,
        started_at=now,
    )
    job = store.jobs.repeated(new) or store.jobs.create(new)

    def heard(job: JobRecord) -> JobRecord:
        goes_on = job.reason == SILENT or any(event.seq == job.last_seq + 1 for event in report.events)
        return replace(_revived(job) if goes_on and not job.is_active else job, spec=spec, heard_at=now)

    store.jobs.change(job.id, heard)
    job = store.events.append(job.id, report.events)
    last = report.events[-1] if report.events else None
    if not (isinstance(last, StatusEvent) and is_ending(last) and last.seq == job.last_seq):
        return job
    if report.summary:
        store.places.run(job).write_summary(report.summary)
    return store.jobs.change(job.id, lambda job: _ended(job, last, now) if job.is_active else job)


def give_up_silent(store: Store, listening_since: float, now: float | None = None) -> None:
    """Silence counts only while the service could have heard."""
    now = now or time.time()

    def judged(job: JobRecord) -> JobRecord:
        if not job.is_active or now - max(job.heard_at or 0, listening_since) < SILENCE_SECONDS:
            return job
        return _ended(job, StatusEvent(status="failed", reason=SILENT), now)

    for job in store.jobs.active_outside():
        store.jobs.change(job.id, judged)


def _revived(job: JobRecord) -> JobRecord:
    return replace(job, status="starting", desired_state="run", reason=None, user_error=False, finished_at=None)


def _ended(job: JobRecord, event: StatusEvent, now: float) -> JobRecord:
    status: JobStatus = "paused"
    reason: str | None = _STOPPED
    if event.status == "succeeded" or job.desired_state == "cancel":
        status, reason = "succeeded" if event.status == "succeeded" else "cancelled", None
    elif event.status == "failed":
        status, reason = "failed", one_line(event.reason or "Its run gave no reason.")
    return replace(
        job,
        status=status,
        reason=reason,
        user_error=status == "failed" and event.user_error,
        stop_requested=False,
        progress=1.0 if status == "succeeded" else job.progress,
        eta_seconds=None,
        finished_at=now if status in FINISHED else None,
    )
