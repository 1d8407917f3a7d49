"""The loops that serve teams beside the reconciler. Each is safe to cut off, and to run on several replicas at once."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mixtune_service.estimates import estimate_waiting
from mixtune_service.refusals import NotFound
from mixtune_service.scheduler.cluster import ClusterBackend
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store
from mixtune_service.sweeps.stopping import EarlyStopper
from mixtune_service.webhooks import deliver_due


def team_loops(store: Store, cluster: ClusterBackend) -> list[tuple[Callable[[], None], float]]:
    """Each with the seconds between its passes."""
    return [
        (partial(deliver_due, store), 1),
        (partial(measure_disk, store), 30),
        (partial(estimate_waiting, store, cluster), 10),
        (EarlyStopper(store).judge_all, 2),
    ]


def measure_disk(store: Store) -> None:
    for job in store.jobs.of_changing_size():
        with suppress(NotFound):
            store.jobs.change(job.id, partial(_measured, store.places.bytes_of(job)))


def _measured(size: int, job: JobRecord) -> JobRecord:
    return replace(job, disk_bytes=size)
