"""Copies a run's events into the database. The run folder is the truth; a driver's reports only make it quicker."""

import itertools
from collections.abc import Sequence

from mixtune.runs.event_log import read_events
from mixtune.runs.events import Event
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store

_BATCH = 2000


def accept_report(job: JobRecord, events: Sequence[Event], store: Store) -> JobRecord:
    job = store.events.append(job.id, events)
    missed_some = any(event.seq > job.last_seq for event in events)
    return catch_up(job, store) if missed_some else job


def catch_up(job: JobRecord, store: Store) -> JobRecord:
    stored = read_events(store.places.run(job), after=job.last_seq)
    while batch := list(itertools.islice(stored, _BATCH)):
        job = store.events.append(job.id, batch)
    return job
