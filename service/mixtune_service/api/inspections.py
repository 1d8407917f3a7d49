"""`mixtune inspect`, over the API."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from mixtune.client.objects import Inspection
from mixtune.spec import JobSpec, parse_spec
from mixtune_service.api import dry_runs
from mixtune_service.api.bodies import Document, documented_body
from mixtune_service.api.context import TheCaller, TheService
from mixtune_service.api.jobs import SPEC_EXAMPLE
from mixtune_service.refusals import NotFound

router = APIRouter(prefix="/v1/inspections", tags=["Inspections"])


@router.post("", status_code=201, openapi_extra=documented_body(JobSpec, SPEC_EXAMPLE))
def create_inspection(
    body: Document,
    caller: TheCaller,
    service: TheService,
    samples: Annotated[int, Query(ge=0, le=100, description="Rendered rows to show for each source.")] = 3,
) -> Inspection:
    """Starts a dry run of a spec: what would be trained, and what is wrong. It takes no workers. Poll for it."""
    return dry_runs.shown(dry_runs.begin(parse_spec(body), samples, caller, service.store), service)


@router.get("/{inspection_id}")
def get_inspection(
    inspection_id: Annotated[str, Path(description="The inspection's id.")], caller: TheCaller, service: TheService
) -> Inspection:
    """The dry run's status and result. It is kept for a week."""
    task = service.store.tasks.find(inspection_id)
    if task is None or task.kind != "inspection" or not caller.sees(task.team):
        raise NotFound(f"There is no inspection {inspection_id!r}. They are kept for a week.")
    return dry_runs.shown(task, service)
