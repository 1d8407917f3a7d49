"""A job's events: as pages, as a stream, as curves, and from its driver."""

import hmac
import time
from collections.abc import AsyncIterator
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope

from mixtune.client.objects import Metrics, Page
from mixtune.errors import UserError
from mixtune.runs.events import Event
from mixtune.spec.keys import join_key
from mixtune_service import curves
from mixtune_service.api.bodies import documented_body, read_body
from mixtune_service.api.context import BearerToken, JobId, Limit, TheJob, TheStore, TheTraining, authenticate
from mixtune_service.api.event_poller import EventPoller
from mixtune_service.refusals import Unauthorized
from mixtune_service.run_events import accept_report
from mixtune_service.store.events import MAX_SEQ
from mixtune_service.store.records import JobRecord, hash_secret

MAX_REPORT_BYTES = 8 << 20
KEY_CHECK_SECONDS = 15.0
_STREAM = EventSourceResponse.media_type
_STREAM_EXAMPLE = 'data: {"seq": 1, "time": 1798218000.5, "type": "status", "status": "preparing"}\nid: 1\n\n'
_REPORT_EXAMPLE = {"events": [{"seq": 1, "time": 1798218000.5, "type": "status", "status": "preparing"}]}


class _StreamRoute(APIRoute):
    """Takes only the requests that ask for a stream."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if _STREAM in Headers(scope=scope).get("accept", "") else (Match.NONE, {})


router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Events"])
streams = APIRouter(prefix=router.prefix, route_class=_StreamRoute, include_in_schema=False)

AfterSeq = Annotated[int, Query(ge=0, le=MAX_SEQ, description="Only events with a higher `seq`.")]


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
def list_events(job: TheJob, store: TheStore, after: AfterSeq = 0, limit: Limit = 100) -> Response:
    """Events in order, numbered from 1 without gaps.

    With `Accept: text/event-stream` they come as server-sent events, live, until the job has ended or is paused. A
    stream also ends when the service restarts: if the job is still going, connect again with `after` or
    the header `Last-Event-ID`.
    """
    # The events were validated on their way in, and are stored as the JSON that goes out.
    page = store.events.after(job.number, after, limit)
    data, has_more = ",".join(body for _, body in page.items), str(page.has_more).lower()
    return Response(f'{{"object":"list","data":[{data}],"has_more":{has_more}}}', media_type="application/json")


@streams.get("/events", response_class=EventSourceResponse)
async def stream_events(
    request: Request,
    job: TheJob,
    store: TheStore,
    key: BearerToken,
    after: AfterSeq = 0,
    last_event_id: Annotated[int, Header(ge=0, le=MAX_SEQ)] = 0,
) -> AsyncIterator[ServerSentEvent]:
    poller: EventPoller = request.app.state.poller
    position, checked_at = (job.number, max(after, last_event_id)), time.monotonic()
    poller.open_streams += 1
    try:
        batch = await poller.now(position)
        while True:
            for seq, body in batch.events:
                position = (job.number, seq)
                yield ServerSentEvent(id=str(seq), raw_data=body)
            if batch.is_last:
                return
            batch = await (poller.now(position) if batch.has_more else poller.next(position, KEY_CHECK_SECONDS))
            if time.monotonic() >= checked_at + KEY_CHECK_SECONDS:
                await to_thread.run_sync(authenticate, store, key)
                checked_at = time.monotonic()
    except Unauthorized:
        return
    finally:
        poller.open_streams -= 1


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
    job: TheTraining,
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
