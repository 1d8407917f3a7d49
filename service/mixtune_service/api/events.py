"""A job's events: as pages, as a stream, as curves, and from its driver."""

import hmac
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError

from mixtune.client.objects import Metrics, Page
from mixtune.errors import UserError
from mixtune.runs.events import Event
from mixtune.spec.keys import join_key
from mixtune_service import curves
from mixtune_service.api.bodies import documented_body, read_body
from mixtune_service.api.context import BearerToken, JobId, Limit, TheJob, TheStore, authenticate
from mixtune_service.api.event_poller import EventPoller
from mixtune_service.refusals import Unauthorized
from mixtune_service.run_events import accept_report
from mixtune_service.store.events import MAX_SEQ
from mixtune_service.store.records import JobRecord, hash_secret

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Events"])

MAX_REPORT_BYTES = 8 << 20
KEEP_ALIVE_SECONDS = 15.0
_STREAM = "text/event-stream"
_STREAM_EXAMPLE = 'id: 1\ndata: {"seq": 1, "time": 1798218000.5, "type": "status", "status": "preparing"}\n\n'
_REPORT_EXAMPLE = {"events": [{"seq": 1, "time": 1798218000.5, "type": "status", "status": "preparing"}]}


class EventPage(Page[Event]):
    pass


class EventReport(BaseModel):
    events: list[Event]


class Receipt(BaseModel):
    last_seq: int


@router.get(
    "/events",
    response_model=EventPage,
    responses={200: {"content": {_STREAM: {"schema": {"type": "string"}, "example": _STREAM_EXAMPLE}}}},
)
def list_events(
    request: Request,
    job: TheJob,
    store: TheStore,
    secret: BearerToken,
    after: Annotated[int, Query(ge=0, le=MAX_SEQ, description="Only events with a higher `seq`.")] = 0,
    limit: Limit = 100,
    last_event_id: Annotated[int, Header(ge=0, le=MAX_SEQ, description="For a stream, the same as `after`.")] = 0,
) -> Response:
    """Events in order, numbered from 1 without gaps.

    With `Accept: text/event-stream` they come as server-sent events, live, until the job has ended or is paused. A
    stream also ends when the service restarts: if the job is still going, connect again with `after`.
    """
    if _STREAM in request.headers.get("accept", ""):
        messages = _messages(
            request.app.state.poller, job, max(after, last_event_id), partial(authenticate, store, secret)
        )
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(messages, media_type=_STREAM, headers=headers)
    # The events were validated on their way in, and are stored as the JSON that goes out.
    page = store.events.after(job.number, after, limit)
    data, has_more = ",".join(body for _, body in page.items), str(page.has_more).lower()
    return Response(f'{{"object":"list","data":[{data}],"has_more":{has_more}}}', media_type="application/json")


def _reporting_job(job_id: JobId, token: BearerToken, store: TheStore) -> JobRecord:
    job = store.jobs.find(job_id)
    if not (job and job.token_hash and hmac.compare_digest(job.token_hash, hash_secret(token or ""))):
        raise Unauthorized("Only the driver that is running this job may report its events, with the job's own token.")
    return job


@router.post("/events", openapi_extra=documented_body(EventReport, _REPORT_EXAMPLE))
async def report_events(
    request: Request, job: Annotated[JobRecord, Depends(_reporting_job)], store: TheStore
) -> Receipt:
    """For the job's driver, with the job's own token. Repeats are ignored, and gaps are filled from the run folder."""
    body = await read_body(request, MAX_REPORT_BYTES)
    told = await to_thread.run_sync(lambda: accept_report(job, _parse_report(body), store))
    return Receipt(last_seq=told.last_seq)


@router.get("/metrics")
def get_metrics(
    request: Request,
    job: TheJob,
    points: Annotated[int, Query(ge=4, le=100_000, description="The most points that a curve may have.")] = 1000,
) -> Metrics:
    """Curves for charts, thinned so that their spikes stay. Steps that were redone after a restart count once."""
    return curves.metrics(request.app.state.histories.of(job), points)


def _parse_report(body: bytes) -> list[Event]:
    try:
        return EventReport.model_validate_json(body).events
    except ValidationError as error:
        finding = error.errors()[0]
        param = join_key(finding["loc"]) or "events"
        raise UserError(f"{param}: {finding['msg']}.", param) from None


async def _messages(
    poller: EventPoller, job: JobRecord, after: int, check_key: Callable[[], Any]
) -> AsyncIterator[str]:
    poller.open_streams += 1
    try:
        batch, checked_at = await poller.now((job.number, after)), time.monotonic()
        while True:
            yield "".join(f"id: {seq}\ndata: {body}\n\n" for seq, body in batch.events) or ": waiting\n\n"
            if batch.is_last:
                return
            after = batch.events[-1][0] if batch.events else after
            position = (job.number, after)
            batch = await (poller.now(position) if batch.has_more else poller.next(position, KEEP_ALIVE_SECONDS))
            if time.monotonic() >= checked_at + KEEP_ALIVE_SECONDS:
                await to_thread.run_sync(check_key)
                checked_at = time.monotonic()
    except Unauthorized:
        return
    finally:
        poller.open_streams -= 1
