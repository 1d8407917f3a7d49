"""Deleting. A record is hidden first and removed last, so whatever a crash interrupts, `sweep` finishes."""

import logging
import time

from mixtune_service.store.records import JobRecord, UploadRecord
from mixtune_service.store.store import Store

log = logging.getLogger(__name__)

_UPLOAD_SILENCE_SECONDS = 600
_INSPECTION_SECONDS = 7 * 24 * 3600


def delete_job(job: JobRecord, store: Store) -> None:
    _free_job(store.jobs.mark_deleted(job.id), store)


def delete_file(file: UploadRecord, store: Store) -> None:
    store.files.mark_deleted(file.id)
    _free_file(file, store)


def sweep(store: Store, now: float | None = None) -> None:
    now = now or time.time()
    for job in store.jobs.marked_deleted():
        _free_job(job, store)
    for file in store.files.abandoned(silent_since=now - _UPLOAD_SILENCE_SECONDS):
        _free_file(file, store)
    store.tasks.remove_inspections(created_before=now - _INSPECTION_SECONDS)


def _free_job(job: JobRecord, store: Store) -> None:
    store.tasks.remove_exports(job.id)
    store.places.job_folder(job).delete()
    if job.sweep and not store.jobs.of_sweep(job.sweep):
        store.tasks.remove_exports(job.sweep)
    store.jobs.remove(job)
    log.info("job=%s deleted", job.id)


def _free_file(file: UploadRecord, store: Store) -> None:
    store.places.file_folder(file).delete()
    store.files.remove(file)
