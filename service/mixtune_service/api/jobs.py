"""Creating, listing and steering jobs."""

from typing import Annotated, Any, Literal

from anyio import to_thread
from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from mixtune.client.objects import Deleted, Inspection, Job, JobKind, JobStatus, Page
from mixtune.runs.estimate import Estimate
from mixtune.spec import JobSpec, parse_spec
from mixtune_service import actions, deletion
from mixtune_service.api import dry_runs
from mixtune_service.api.bodies import Document, documented_body, validated
from mixtune_service.api.context import (
    After,
    IdempotencyKey,
    Limit,
    TheCaller,
    TheJob,
    TheService,
    TheStore,
    TheTraining,
)
from mixtune_service.store.records import JobRecord

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])

SPEC_EXAMPLE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sources": [
        {"name": "client", "path": "file-0b7d2f6a9c1e4853", "weight": 0.45},
        {"name": "pile", "path": "hf://datasets/monology/pile-uncopyrighted", "weight": 0.55, "replay": True},
    ],
}


class ResumeRequest(BaseModel):
    """Settings to replace, written as in a spec."""

    model_config = ConfigDict(extra="forbid")

    compute: dict[str, Any] = Field(default_factory=dict)
    checkpoints: dict[str, Any] = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict, description="A higher `epochs`, `steps` or `tokens`.")


@router.post(
    "",
    status_code=201,
    openapi_extra=documented_body(JobSpec, SPEC_EXAMPLE),
    response_model=Job,
    responses={200: {"model": Inspection, "description": "The answer to a dry run."}},
)
async def create_job(
    body: Document,
    caller: TheCaller,
    service: TheService,
    idempotency_key: IdempotencyKey = None,
    dry_run: Annotated[
        bool, Query(description="Queue nothing: inspect the spec, and estimate its time and cost.")
    ] = False,
    wait: Annotated[int, Query(ge=0, le=1800, description="The most seconds to wait for a dry run's result.")] = 300,
) -> Job | JSONResponse:
    """Queues a job. The body is its spec, as JSON, or as YAML with `Content-Type: application/yaml`.

    A spec may read uploads (`file-...`), earlier jobs (`job:<id>`), the Hub, and the places that the operator allows.
    One with a `sweep` queues a job for each run. The answer is the first, whose `sweep` names the group.

    A dry run is refused where the job would be. If it takes longer than `wait`, poll `/v1/inspections/{id}`.
    """
    spec = await to_thread.run_sync(parse_spec, body)
    if dry_run:
        return JSONResponse((await dry_runs.finished(spec, caller, service, wait)).model_dump(mode="json"))
    return shown(await to_thread.run_sync(actions.submit, spec, caller, service.store, idempotency_key))


@router.get("")
def list_jobs(
    caller: TheCaller,
    store: TheStore,
    after: After = None,
    limit: Limit = 20,
    status: Annotated[JobStatus | None, Query(description="Only jobs with this status.")] = None,
    kind: Annotated[JobKind | Literal["all"], Query(description="Only jobs of this kind.")] = "training",
) -> Page[Job]:
    """Your team's jobs, newest first."""
    found = store.jobs.page(caller, limit=limit, after=after, status=status, kind=None if kind == "all" else kind)
    return Page[Job](data=list(map(shown, found.items)), has_more=found.has_more)


@router.get("/{job_id}")
def get_job(job: TheJob) -> Job:
    """A job's status and progress, and why it waits or failed."""
    return shown(job)


@router.post("/{job_id}/pause")
def pause_job(job: TheTraining, caller: TheCaller, store: TheStore) -> Job:
    """Finishes the step, saves, and frees the workers. The status becomes `paused` once that is done."""
    return shown(actions.pause(job, caller, store))


@router.post(
    "/{job_id}/resume", openapi_extra=documented_body(ResumeRequest, {"compute": {"workers": 4}}, required=False)
)
def resume_job(job: TheJob, body: Document, caller: TheCaller, store: TheStore) -> Job:
    """Queues a paused or failed job again, or a succeeded one with a longer run. It goes on from its checkpoint."""
    unknown = "cannot change on a resume; only compute, checkpoints, and train.epochs, steps and tokens can."
    changes = validated(ResumeRequest, body, unknown).model_dump()
    return shown(actions.resume(job, changes, caller, store))


@router.post("/{job_id}/cancel")
def cancel_job(job: TheJob, caller: TheCaller, store: TheStore) -> Job:
    """Ends the job for good. Its checkpoints stay until it is deleted."""
    return shown(actions.cancel(job, caller, store))


@router.delete("/{job_id}")
def delete_job(job: TheJob, store: TheStore) -> Deleted:
    """Frees a finished job's storage: its model, checkpoints, events and logs. Its uploads stay."""
    deletion.delete_job(job, store)
    return Deleted(object="job", id=job.id)


def shown(job: JobRecord) -> Job:
    return Job(
        id=job.id,
        kind=job.kind,
        name=job.spec.get("name"),
        team=job.team,
        created_by=job.created_by,
        status=job.status,
        reason=job.reason,
        user_error=job.user_error,
        stopping=job.desired_state if job.is_active and job.desired_state != "run" else None,
        priority=job.spec.get("priority", 0),
        step=job.step,
        progress=job.progress,
        eta_seconds=job.eta_seconds,
        attempts=job.attempt,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        spec=job.spec,
        output=job.output,
        sweep=job.sweep,
        queue_position=job.queue_position if job.status == "queued" else None,
        expected_start=job.expected_start if job.status == "queued" else None,
        estimate=Estimate.model_validate(job.estimate) if job.estimate else None,
        gpu_hours=job.gpu_seconds / 3600,
    )
