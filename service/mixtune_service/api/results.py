"""What a job leaves behind: checkpoints, logs, the summary, the report and the model."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import anyio
from anyio import to_thread
from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, StreamingResponse
from pydantic import ValidationError

from mixtune.client.archive import pieces
from mixtune.client.objects import Checkpoint, Page, PendingExport, Push
from mixtune.runs.checkpoints import list_checkpoints
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import ADAPTER_CONFIG
from mixtune.runs.storage import Location
from mixtune.runs.summary import Pushed, Summary
from mixtune.spec import HubSpec
from mixtune.spec.export import Quantize
from mixtune.spec.fields import Whole
from mixtune.spec.messages import explain
from mixtune_service.api.bodies import Document, documented_body
from mixtune_service.api.context import After, Limit, Service, TheJob, TheService, TheStore, TheTraining
from mixtune_service.api.downloads import TAR, documented_download, folder_response
from mixtune_service.refusals import Conflict, NotFound, Unavailable
from mixtune_service.scheduler.cluster import ClusterUnavailable
from mixtune_service.store.records import JobRecord, RecordPage, TaskRecord
from mixtune_service.store.store import Store
from mixtune_service.task_runner import export_task, push_task

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Results"])


def checkpoints_page(job: JobRecord, store: Store, after: str | None, limit: int) -> RecordPage[Checkpoint]:
    """Newest first. An old checkpoint may be deleted between two pages, so `after` need not exist any more."""
    found = [
        Checkpoint(id=f"step-{m.step}", step=m.step, bytes=m.bytes, eval_losses=m.eval_losses, created_at=m.time)
        for m in reversed(list_checkpoints(store.places.run(job)))
    ]
    if after is not None:
        if not (step := after.removeprefix("step-")).isdecimal() or len(step) > 18:
            raise NotFound(f"{after!r} is no checkpoint's id; those look like step-100.", "after")
        found = [checkpoint for checkpoint in found if checkpoint.step < int(step)]
    return RecordPage.of(found, limit)


@router.get("/checkpoints")
def list_job_checkpoints(job: TheJob, store: TheStore, after: After = None, limit: Limit = 100) -> Page[Checkpoint]:
    """The checkpoints that are in storage now, newest first. `/model?step=` downloads one as a model."""
    found = checkpoints_page(job, store, after, limit)
    return Page[Checkpoint](data=found.items, has_more=found.has_more)


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(job: TheJob, service: TheService) -> StreamingResponse:
    """The driver's output, of all attempts. It is copied to storage as the job runs, so it outlives the cluster."""
    return StreamingResponse(
        _logs(job, service), media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"}
    )


@router.get("/summary")
def get_summary(job: TheTraining, store: TheStore) -> Summary:
    """How the run ended, in figures: the mix as asked and as delivered, and held-out loss before and after."""
    if summary := store.places.run(job).read_summary():
        return summary
    raise Conflict(f"Job {job.id} has no summary: one is written when its training stops, and it is {job.status}.")


@router.get("/report", response_class=HTMLResponse)
def get_report(job: TheTraining, store: TheStore) -> HTMLResponse:
    """What was learned and what was forgotten, as one page that also opens offline."""
    file = store.places.run(job).report_file
    if job.status != "succeeded":
        raise Conflict(f"Job {job.id} has no report: one is written when it succeeds, and it is {job.status}.")
    if not file.exists():
        raise NotFound(f"The report of job {job.id} could not be made. A notice among its events says why.")
    policy = "sandbox; default-src 'none'; style-src 'unsafe-inline'"
    return HTMLResponse(file.read_bytes(), headers={"Content-Security-Policy": policy})


@router.get(
    "/model",
    response_class=StreamingResponse,
    responses=documented_download("The model's files.", TAR)
    | {202: {"model": PendingExport, "description": "`wait` has passed, and the export goes on. Ask again."}},
)
async def download_model(
    request: Request,
    job: TheTraining,
    service: TheService,
    merged: Annotated[bool, Query(description="LoRA merged into the base model, instead of the adapter.")] = False,
    step: Annotated[int | None, Query(ge=0, description="This checkpoint, instead of the delivered model.")] = None,
    gguf: Annotated[Quantize | None, Query(description="A GGUF file of this type, with a Modelfile.")] = None,
    wait: Annotated[int | None, Query(ge=0, le=3600, description="The most seconds to wait for an export.")] = None,
) -> Response:
    """A tar archive of a folder that `transformers` or `peft` loads, or with `gguf`, llama.cpp and Ollama.

    What the run did not write itself is exported first, and the answer waits for that. If the connection is lost
    meanwhile, ask again: the export goes on, and is kept.
    """
    found = await to_thread.run_sync(model_or_export, job, service.store, merged, step, gguf)
    folder = found if isinstance(found, Location) else await exported(found, job, service, request, wait)
    if isinstance(folder, PendingExport):
        return JSONResponse(folder.model_dump(), 202)
    return await to_thread.run_sync(folder_response, folder, f"{job.id}.tar")


class PushRequest(HubSpec):
    merged: bool | None = None
    """Whole weights, even where an adapter would do. As the job's `export.merge` unless given."""
    gguf: Quantize | None = None
    """A GGUF file of this type goes up too. As the job's `export.gguf` unless given."""
    step: Whole | None = None
    """This checkpoint, instead of the delivered model."""


@router.post("/pushes", status_code=201, openapi_extra=documented_body(PushRequest, {"repo": "acme/support-bot"}))
def create_push(job: TheTraining, body: Document, store: TheStore) -> Push:
    """Starts putting the model on the Hugging Face Hub, with the team's secret `HF_TOKEN`. Poll for it."""
    try:
        asked = PushRequest.model_validate(body)
    except ValidationError as error:
        raise explain(error, PushRequest) from None
    task = push_task(job, _kept_step(job, store, asked.step), asked, asked.merged, asked.gguf)
    return _shown_push(store.tasks.ensure(task, store.settings.max_queued_jobs))


@router.get("/pushes/{push_id}")
def get_push(job: TheTraining, push_id: Annotated[str, Path(description="The push's id.")], store: TheStore) -> Push:
    """Its status, and the repository's address or why it failed."""
    task = store.tasks.find(push_id) if push_id.startswith(f"{job.id}-push-") else None
    if task is None:
        raise NotFound(f"Job {job.id} has no push {push_id!r}.")
    return _shown_push(task)


def _logs(job: JobRecord, service: Service) -> Iterator[bytes]:
    for attempt in range(1, job.attempt + 1):
        live = None
        if attempt == job.attempt and job.is_active:
            with suppress(ClusterUnavailable):
                live = service.cluster.logs(job.submission_id)
        if live:
            yield live.encode(errors="replace")
        elif (stored := service.store.places.log(job, attempt)).exists():
            yield from pieces(stored)


def model_or_export(
    job: JobRecord, store: Store, merged: bool, step: int | None, gguf: Quantize | None = None
) -> Location | TaskRecord:
    run, summary = _run_of(job, store)
    merged = merged and job.spec.get("tune", {}).get("method", "lora") == "lora"
    if summary and step in (None, summary.selected_step):
        if gguf and summary.gguf and summary.gguf.quantize == gguf:
            return run.gguf
        if not gguf and not (merged and (run.model / ADAPTER_CONFIG).exists()):
            return run.model
        # `merged/` is this attempt's only if its spec asks for it.
        if not gguf and job.spec.get("export", {}).get("merge") and run.merged.exists():
            return run.merged
    task = export_task(job, _kept_step(job, store, step), merged, gguf)
    return store.tasks.ensure(task, store.settings.max_queued_jobs)


def _run_of(job: JobRecord, store: Store) -> tuple[RunFolder, Summary | None]:
    if job.output:
        raise Conflict(f"Job {job.id} was started outside the service. Its model and checkpoints are in {job.output}.")
    run = store.places.run(job)
    return run, run.read_summary() if job.status == "succeeded" else None


def _kept_step(job: JobRecord, store: Store, step: int | None) -> int:
    """The delivered one, unless another is asked for."""
    run, summary = _run_of(job, store)
    step = summary.selected_step if summary and step is None else step
    steps = [manifest.step for manifest in list_checkpoints(run)]
    kept = f"It has checkpoints at steps {', '.join(map(str, steps))}." if steps else "It has no checkpoint."
    if step is None:
        raise Conflict(f"Job {job.id} is {job.status}, so it has no final model; ask for a step. {kept}")
    if step not in steps:
        raise NotFound(f"Job {job.id} has no checkpoint at step {step}. {kept}", "step")
    return step


def _shown_push(task: TaskRecord) -> Push:
    result = Pushed.model_validate(task.result) if task.result else None
    return Push(id=task.id, status=task.status, result=result, error=task.error, created_at=task.created_at)


async def exported(
    task: TaskRecord, job: JobRecord, service: Service, request: Request, wait: int | None
) -> Location | PendingExport:
    deadline = math.inf if wait is None else time.monotonic() + wait
    current: TaskRecord | None = task
    while current and current.status in ("queued", "running"):
        if service.stopping.is_set() or await request.is_disconnected():
            raise Unavailable("The export is not finished yet. Ask again.")
        if time.monotonic() >= deadline:
            waits = current.status == "queued"
            return PendingExport(message="Waiting for other exports to finish." if waits else "Exporting the model.")
        await anyio.sleep(0.3)
        current = await to_thread.run_sync(service.store.tasks.find, task.id)
    if not current or not current.result:
        raise Conflict(f"The export failed: {current.error if current else 'the job has been deleted.'}")
    return service.store.places.exports(job) / str(current.result["folder"])
