"""The database's copy of each run's events. It never has a gap, so a reader's position is one number."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sqlalchemy import bindparam, func, insert, select

from mixtune.runs.events import EVENT, Event, StatusEvent, StepEvent
from mixtune_service.reasons import one_line
from mixtune_service.store.database import Database
from mixtune_service.store.jobs import change_job
from mixtune_service.store.records import JobRecord, RecordPage
from mixtune_service.store.tables import events

MAX_SEQ = 2**53
_OF_JOB = select(events.c.seq, events.c.body).where(events.c.job == bindparam("job"))
_AFTER = _OF_JOB.where(events.c.seq > bindparam("seq")).order_by(events.c.seq).limit(bindparam("limit"))
_BEFORE = _OF_JOB.where(events.c.seq < bindparam("seq")).order_by(events.c.seq.desc()).limit(bindparam("limit"))

StoredEvent = tuple[int, str]  # its seq and its JSON


class Events:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, job_id: str, offered: Sequence[Event]) -> JobRecord:
        """Stores the events that continue the job's sequence. Repeats, and whatever follows a gap, are left out."""
        with self._database.write() as connection:

            def extend(job: JobRecord) -> JobRecord:
                fresh = _continuing(offered, job.last_seq)
                rows = [
                    {"job": job.number, "seq": event.seq, "type": event.type, "body": EVENT.dump_json(event).decode()}
                    for event in fresh
                ]
                if rows:
                    connection.execute(insert(events), rows)
                for event in fresh:
                    job = _told(job, event)
                return replace(job, last_seq=job.last_seq + len(fresh))

            return change_job(connection, job_id, extend)

    def after(self, job_number: int, seq: int, limit: int) -> RecordPage[StoredEvent]:
        """Oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(_AFTER, {"job": job_number, "seq": seq, "limit": limit + 1})
            return RecordPage.of([(row[0], row[1]) for row in rows.all()], limit)

    def before(self, job_number: int, seq: int, limit: int) -> RecordPage[StoredEvent]:
        """Newest first."""
        with self._database.read() as connection:
            rows = connection.execute(_BEFORE, {"job": job_number, "seq": seq, "limit": limit + 1})
            return RecordPage.of([(row[0], row[1]) for row in rows.all()], limit)

    def bodies(self, job_number: int, first_seq: int, last_seq: int) -> list[tuple[str, str]]:
        """The type and the JSON of each of these events, in order."""
        wanted = (events.c.job == job_number) & events.c.seq.between(first_seq, last_seq)
        with self._database.read() as connection:
            rows = connection.execute(select(events.c.type, events.c.body).where(wanted).order_by(events.c.seq))
            return [(type, body) for type, body in rows.all()]

    def first_step(self, job: JobRecord) -> StepEvent | None:
        query = _OF_JOB.where(events.c.type == "step").order_by(events.c.seq).limit(1)
        with self._database.read() as connection:
            row = connection.execute(query, {"job": job.number}).first()
        return StepEvent.model_validate_json(row[1]) if row else None

    def last_time(self, job: JobRecord) -> float:
        last = self.bodies(job.number, job.last_seq, job.last_seq)
        return EVENT.validate_json(last[0][1]).time if last else 0

    def count(self, group: Iterable[JobRecord], type: str) -> int:
        query = select(func.count()).where(events.c.job.in_([job.number for job in group]), events.c.type == type)
        with self._database.read() as connection:
            return connection.execute(query).scalar_one()

    def of_types(self, job: JobRecord, *types: str, first_seq: int = 1) -> Iterator[Event]:
        wanted = _OF_JOB.where(events.c.type.in_(types), events.c.seq.between(first_seq, job.last_seq))
        with self._database.read() as connection:
            rows = connection.execute(wanted.order_by(events.c.seq), {"job": job.number}).all()
        return (EVENT.validate_json(body) for _, body in rows)


def _continuing(offered: Iterable[Event], last_seq: int) -> list[Event]:
    by_seq = {event.seq: event for event in offered}
    fresh: list[Event] = []
    while event := by_seq.get(last_seq + len(fresh) + 1):
        fresh.append(event)
    return fresh


def _told(job: JobRecord, event: Event) -> JobRecord:
    """The job as it stands after `event`. How an attempt ended is for the reconciler to say."""
    if not job.is_active or event.seq < job.attempt_first_seq:
        return job
    if isinstance(event, StepEvent):
        eta = event.eta_seconds if math.isfinite(event.eta_seconds or 0) else None
        progress = min(1.0, max(0.0, event.progress))
        step = min(MAX_SEQ, max(0, event.step))
        job = replace(job, status="running", step=step, progress=progress, eta_seconds=eta)
        return job if job.stop_requested else replace(job, reason=None)
    if isinstance(event, StatusEvent):
        job = replace(job, awaits_nodes=event.status == "waiting")
    if isinstance(event, StatusEvent) and event.workers:
        job = replace(job, workers=min(max(event.workers, 1), job.most_workers or job.compute.max_workers))
    if isinstance(event, StatusEvent) and not job.stop_requested:
        status = "running" if event.status == "running" else job.status
        return replace(job, status=status, reason=event.reason and one_line(event.reason))
    return job
