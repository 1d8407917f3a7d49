"""Time and cost of jobs that have not started: an inspection's work, at the speed of the cluster's earlier jobs."""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import replace

from mixtune.cluster.capacity import need_of
from mixtune.runs.estimate import Estimate, Work, estimate, price_of
from mixtune.spec.job import stored_spec
from mixtune_service.inputs import parent_ids
from mixtune_service.refusals import NotFound, QueueFull
from mixtune_service.scheduler.cluster import ClusterBackend, ClusterUnavailable
from mixtune_service.store.records import JobRecord, TaskRecord
from mixtune_service.store.store import Store
from mixtune_service.sweeps.data import kind_of_data
from mixtune_service.task_runner import inspection_task

WORTH_ESTIMATING_SECONDS = 60
_RETRY_SECONDS = 1800


def estimate_of(task: TaskRecord, store: Store, cluster: ClusterBackend) -> Estimate | None:
    if not (works := list(map(Work.model_validate, (task.result or {}).get("work", ())))):
        return None
    try:
        capacity = cluster.capacity()
    except ClusterUnavailable:
        return None
    runs = stored_spec(task.arguments["spec"]).runs()
    needs = {need_of(run.compute, capacity.nodes, capacity.groups) for _, run in runs}
    if len(hardware := set(map(capacity.hardware, needs))) > 1:
        return None
    found = estimate(works, name := hardware.pop(), store.speeds.on(name))
    return found and found.priced(price_of(name, store.settings.prices), store.settings.currency)


def estimate_waiting(store: Store, cluster: ClusterBackend, now: float | None = None) -> None:
    """That takes an inspection, so it is done only for jobs that do wait, and for one at a time."""
    since = (now or time.time()) - WORTH_ESTIMATING_SECONDS
    waiting = [job for job in store.jobs.with_status("queued") if job.kind == "training" and job.created_at <= since]
    for job in sorted((job for job in waiting if not job.estimate), key=lambda job: job.queue_position or 0):
        parents = map(store.jobs.find, parent_ids(job.spec))
        if not all(parent and parent.status == "succeeded" for parent in parents):
            continue
        with suppress(QueueFull, NotFound):
            task = store.tasks.find(_task_id(job))
            if task and _gave_nothing(task) and task.created_at < since - _RETRY_SECONDS:
                store.tasks.remove(task.id)
                task = None
            task = task or store.tasks.ensure(_task(job, store), store.settings.max_queued_jobs)
            if task.status in ("queued", "running"):
                return
            if found := estimate_of(task, store, cluster):
                _keep(job, found, store)


def _gave_nothing(task: TaskRecord) -> bool:
    return task.status in ("failed", "succeeded") and not (task.result or {}).get("work")


def _task_id(job: JobRecord) -> str:
    """A sweep's runs on the same data share one. It begins with their id, and so is removed with them."""
    facts = json.dumps([kind_of_data(job), job.spec.get("compute")])
    return f"{job.sweep or job.id}-estimate-{hashlib.sha256(facts.encode()).hexdigest()[:16]}"


def _task(job: JobRecord, store: Store) -> TaskRecord:
    inspection = inspection_task(stored_spec(job.spec), 0, store.jobs.needed_ids(job), job.team)
    return replace(inspection, id=_task_id(job), kind="estimate")


def _keep(job: JobRecord, found: Estimate, store: Store) -> None:
    store.jobs.change(job.id, lambda job: replace(job, estimate=found.model_dump(mode="json")))
