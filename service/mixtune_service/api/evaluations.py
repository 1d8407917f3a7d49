"""Jobs that score models on the same rows. They are listed, cancelled and deleted like any other."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from mixtune.client.archive import pieces
from mixtune.client.objects import Job
from mixtune.runs.evaluation import PREDICTIONS_FILE, RESULT_FILE, EvaluationResult
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec, parse_evaluation
from mixtune_service import actions
from mixtune_service.api.bodies import Document, documented_body
from mixtune_service.api.context import IdempotencyKey, TheCaller, TheJob, TheStore
from mixtune_service.api.downloads import documented_download
from mixtune_service.api.jobs import shown
from mixtune_service.refusals import Conflict
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store

router = APIRouter(prefix="/v1/evaluations", tags=["Evaluations"])

_JSON_LINES = "application/x-ndjson"
_EXAMPLE = {
    "models": ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"],
    "data": "file-0b7d2f6a9c1e4853",
    "shots": 8,
}


@router.post("", status_code=201, openapi_extra=documented_body(EvaluationSpec, _EXAMPLE))
def create_evaluation(
    body: Document, caller: TheCaller, store: TheStore, idempotency_key: IdempotencyKey = None
) -> Job:
    """Queues a job that scores models, such as `job:<id>`, on the same rows. `/v1/jobs/{job_id}` follows it."""
    return shown(actions.submit(parse_evaluation(body), caller, store, idempotency_key))


@router.get("/{job_id}/result")
def get_evaluation_result(job: TheJob, store: TheStore) -> EvaluationResult:
    """Each model's scores, and its difference from the first, with 95% intervals."""
    return EvaluationResult.model_validate_json(_output(job, store, RESULT_FILE).read_bytes())


@router.get(
    "/{job_id}/predictions",
    response_class=StreamingResponse,
    responses=documented_download("A line of JSON for each row.", _JSON_LINES),
)
def get_evaluation_predictions(job: TheJob, store: TheStore) -> StreamingResponse:
    """Every scored row, with each model's answer."""
    headers = {"X-Content-Type-Options": "nosniff", "Content-Disposition": f'attachment; filename="{job.id}.jsonl"'}
    return StreamingResponse(pieces(_output(job, store, PREDICTIONS_FILE)), media_type=_JSON_LINES, headers=headers)


def _output(job: JobRecord, store: Store, name: str) -> Location:
    if job.kind != "evaluation":
        raise Conflict(f"Job {job.id} is no evaluation. Its figures are at /v1/jobs/{job.id}/summary.")
    if job.status != "succeeded":
        raise Conflict(f"Job {job.id} has no result: one is written when it succeeds, and it is {job.status}.")
    return store.places.run(job).location / name
