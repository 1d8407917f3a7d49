"""What inspections and `POST /v1/jobs?dry_run=true` share."""

import time

import anyio
from anyio import to_thread

from mixtune.client.objects import Inspection
from mixtune.spec import JobSpec
from mixtune_service.actions import accepted_runs
from mixtune_service.api.context import Service
from mixtune_service.estimates import estimate_of
from mixtune_service.inputs import admit, parent_ids
from mixtune_service.refusals import Conflict
from mixtune_service.store.records import Caller, TaskRecord
from mixtune_service.store.store import Store
from mixtune_service.task_runner import inspection_task


def begin(spec: JobSpec, samples: int, caller: Caller, store: Store) -> TaskRecord:
    runs = [run for _, run in spec.runs()]
    needed_ids = {needed for run in runs for needed in admit(run, caller, store)}
    for job_id in {job_id for run in runs for job_id in parent_ids(run.given())}:
        if store.jobs.get(job_id, caller).status != "succeeded":
            raise Conflict(f"Job {job_id} has no result yet. Inspect with the model that it starts from.", "model.path")
    return store.tasks.ensure(inspection_task(spec, samples, needed_ids, caller.team), store.settings.max_queued_jobs)


def shown(task: TaskRecord, service: Service) -> Inspection:
    estimate = estimate_of(task, service.store, service.cluster)
    # The command's own estimate is for the service's machine, where nothing trains.
    result = task.result and task.result | {"estimate": estimate and estimate.model_dump(mode="json")}
    return Inspection(
        id=task.id, status=task.status, result=result, estimate=estimate, error=task.error, created_at=task.created_at
    )


async def finished(spec: JobSpec, caller: Caller, service: Service, wait: float) -> Inspection:
    """Or as it stands after `wait` seconds."""
    store, deadline = service.store, time.monotonic() + wait

    def begin_if_accepted() -> TaskRecord:
        store.jobs.require_room(
            caller.team, store.settings.max_queued_jobs, len(list(accepted_runs(spec, caller, store)))
        )
        return begin(spec, 0, caller, store)

    task = await to_thread.run_sync(begin_if_accepted)
    while task.status in ("queued", "running") and time.monotonic() < deadline and not service.stopping.is_set():
        await anyio.sleep(0.3)
        current = await to_thread.run_sync(store.tasks.find, task.id)
        task = current or task
    return await to_thread.run_sync(shown, task, service)
