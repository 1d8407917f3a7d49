"""OpenAI's fine-tuning routes. They act on the same jobs as `/v1/jobs`."""

import re
import time

from fastapi import APIRouter, Request

from mixtune.client.objects import Page
from mixtune.errors import UserError
from mixtune.runs.events import EVENT
from mixtune.spec.job import stored_spec
from mixtune_service import actions
from mixtune_service.api.bodies import Document, documented_body, validated
from mixtune_service.api.context import After, IdempotencyKey, Limit, TheCaller, TheStore, TheTraining
from mixtune_service.api.results import checkpoints_page
from mixtune_service.openai import objects
from mixtune_service.openai.objects import EVENT_PREFIX, FineTuningCheckpoint, FineTuningEvent, FineTuningJob
from mixtune_service.openai.requests import FineTuningRequest, in_openai_terms, refuse_unsupported, to_spec
from mixtune_service.store.events import MAX_SEQ
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store

router = APIRouter(prefix="/v1/fine_tuning/jobs", tags=["OpenAI's fine-tuning API"])

_MAX_FILTERS = 16
_EXAMPLE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "training_file": "file-0b7d2f6a9c1e4853",
    "method": {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 3}}},
    "replay": {"path": "hf://datasets/monology/pile-uncopyrighted", "weight": 0.2},
}


@router.post("", openapi_extra=documented_body(FineTuningRequest, _EXAMPLE))
def create_fine_tuning_job(
    body: Document, caller: TheCaller, store: TheStore, idempotency_key: IdempotencyKey = None
) -> FineTuningJob:
    """Queues a LoRA job, supervised or with DPO. What mixtune does not support is refused by name."""
    refuse_unsupported(body)
    request = validated(FineTuningRequest, body, "is not supported. Leave it out.")
    try:
        spec = to_spec(request, store.settings.default_replay)
        job = actions.submit(spec, caller, store, idempotency_key, request.model_dump(mode="json", exclude_unset=True))
    except UserError as error:
        raise in_openai_terms(error) from None
    return _shown(job, store)


@router.get("")
def list_fine_tuning_jobs(
    request: Request, caller: TheCaller, store: TheStore, after: After = None, limit: Limit = 20
) -> Page[FineTuningJob]:
    """Your team's jobs, newest first. `metadata[key]=value` in the query filters them."""
    named = ((re.fullmatch(r"metadata\[(.*)\]", key, re.DOTALL), value) for key, value in request.query_params.items())
    metadata = {key[1]: value for key, value in named if key}
    if len(metadata) > _MAX_FILTERS:
        raise UserError(f"Filter by {_MAX_FILTERS} metadata keys at most.", "metadata")
    found = store.jobs.page(caller, limit=limit, after=after, metadata=metadata)
    shown = [_shown(job, store) for job in found.items]
    return Page[FineTuningJob](data=shown, has_more=found.has_more)


@router.get("/{job_id}")
def get_fine_tuning_job(job: TheTraining, store: TheStore) -> FineTuningJob:
    """A job's status. Download its model from `/v1/jobs/{id}/model`."""
    return _shown(job, store)


@router.post("/{job_id}/cancel")
def cancel_fine_tuning_job(job: TheTraining, caller: TheCaller, store: TheStore) -> FineTuningJob:
    """Ends the job for good."""
    return _shown(actions.cancel(job, caller, store), store)


@router.post("/{job_id}/pause")
def pause_fine_tuning_job(job: TheTraining, caller: TheCaller, store: TheStore) -> FineTuningJob:
    """Saves, and frees the workers."""
    return _shown(actions.pause(job, caller, store), store)


@router.post("/{job_id}/resume")
def resume_fine_tuning_job(job: TheTraining, caller: TheCaller, store: TheStore) -> FineTuningJob:
    """Goes on from the last checkpoint."""
    return _shown(actions.resume(job, {}, caller, store), store)


@router.get("/{job_id}/events")
def list_fine_tuning_events(
    job: TheTraining, store: TheStore, after: After = None, limit: Limit = 20
) -> Page[FineTuningEvent]:
    """Newest first."""
    if after is not None and not re.fullmatch(EVENT_PREFIX + "[0-9]{1,15}", after):
        raise UserError(f"{after!r} is no event's id; those look like {EVENT_PREFIX}12.", "after")
    found = store.events.before(job.number, int(after.removeprefix(EVENT_PREFIX)) if after else MAX_SEQ, limit)
    source = objects.client_source(stored_spec(job.spec)).name
    shown = [objects.event_object(EVENT.validate_json(body), source) for _, body in found.items]
    return Page[FineTuningEvent](data=shown, has_more=found.has_more)


@router.get("/{job_id}/checkpoints")
def list_fine_tuning_checkpoints(
    job: TheTraining, store: TheStore, after: After = None, limit: Limit = 10
) -> Page[FineTuningCheckpoint]:
    """Newest first."""
    found, source = checkpoints_page(job, store, after, limit), objects.client_source(stored_spec(job.spec)).name
    shown = [objects.checkpoint_object(checkpoint, job.id, source) for checkpoint in found.items]
    return Page[FineTuningCheckpoint](data=shown, has_more=found.has_more)


def _shown(job: JobRecord, store: Store) -> FineTuningJob:
    return objects.job_object(job, store.events.first_step(job), time.time())
