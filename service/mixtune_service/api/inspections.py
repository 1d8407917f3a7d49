"""`mixtune inspect`, over the API."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from mixtune.client.objects import Inspection
from mixtune.spec import JobSpec, parse_spec
from mixtune_service.api.bodies import Document, documented_body
from mixtune_service.api.context import TheCaller, TheStore
from mixtune_service.api.jobs import SPEC_EXAMPLE
from mixtune_service.inputs import admit, parent_ids
from mixtune_service.refusals import Conflict, NotFound
from mixtune_service.store.records import TaskRecord
from mixtune_service.task_runner import inspection_task

router = APIRouter(prefix="/v1/inspections", tags=["Inspections"])


@router.post("", status_code=201, openapi_extra=documented_body(JobSpec, SPEC_EXAMPLE))
def create_inspection(
    body: Document,
    caller: TheCaller,
    store: TheStore,
    samples: Annotated[int, Query(ge=0, le=100, description="Rendered rows to show for each source.")] = 3,
) -> Inspection:
    """Starts a dry run of a spec: what would be trained, and what is wrong. It takes no workers. Poll for it."""
    spec = parse_spec(body)
    needed_ids = admit(spec, caller, store)
    for earlier in (store.jobs.get(job_id, caller) for job_id in parent_ids(spec.given())):
        if earlier.status != "succeeded":
            advice = "Inspect with the model that it starts from."
            raise Conflict(f"Job {earlier.id} has no result yet. {advice}", "model.path")
    task = inspection_task(spec, samples, needed_ids, caller.team)
    return _shown(store.tasks.ensure(task, store.settings.max_queued_jobs))


@router.get("/{inspection_id}")
def get_inspection(
    inspection_id: Annotated[str, Path(description="The inspection's id.")], caller: TheCaller, store: TheStore
) -> Inspection:
    """The dry run's status and result. It is kept for a week."""
    task = store.tasks.find(inspection_id)
    if task is None or task.kind != "inspection" or not caller.sees(task.team):
        raise NotFound(f"There is no inspection {inspection_id!r}. They are kept for a week.")
    return _shown(task)


def _shown(task: TaskRecord) -> Inspection:
    return Inspection(id=task.id, status=task.status, result=task.result, error=task.error, created_at=task.created_at)
