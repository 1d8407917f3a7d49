"""What routes are given: the service, who is calling, and the job that the path names."""

import threading
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Header, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from mixtune_service.refusals import Conflict, Unauthorized
from mixtune_service.scheduler.cluster import ClusterBackend
from mixtune_service.scheduler.reconciler import Reconciler
from mixtune_service.store.keys import DEFAULT_TEAM
from mixtune_service.store.records import Caller, JobRecord
from mixtune_service.store.store import Store


@dataclass(frozen=True)
class Service:
    store: Store
    cluster: ClusterBackend
    reconciler: Reconciler
    stopping: threading.Event = field(default_factory=threading.Event)


_BEARER = HTTPBearer(
    auto_error=False, scheme_name="API key", description="From `mixtune keys create`. Not needed until one is made."
)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _store(request: Request) -> Store:
    return (await _service(request)).store


async def _secret(credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> str | None:
    return credentials.credentials if credentials else None


TheService = Annotated[Service, Depends(_service)]
TheStore = Annotated[Store, Depends(_store)]
BearerToken = Annotated[str | None, Depends(_secret)]


def authenticate(store: TheStore, secret: BearerToken) -> Caller:
    if secret and (caller := store.keys.caller(secret)):
        return caller
    if not store.keys.any_made():
        return Caller(DEFAULT_TEAM, admin=True)  # `local_only` has made sure that the request comes from this machine
    if secret:
        raise Unauthorized("The API key is wrong or has been revoked. Ask the operator for a new one.")
    raise Unauthorized("This service needs an API key. Set MIXTUNE_API_KEY, or send Authorization: Bearer KEY.")


TheCaller = Annotated[Caller, Depends(authenticate)]
JobId = Annotated[str, Path(description="The job's id.", examples=["job-5f3c9a1e7b2d4c60"])]


def _job(job_id: JobId, caller: TheCaller, store: TheStore) -> JobRecord:
    return store.jobs.get(job_id, caller)


TheJob = Annotated[JobRecord, Depends(_job)]


def _training(job: TheJob) -> JobRecord:
    if job.kind != "training":
        raise Conflict(f"Job {job.id} is an evaluation, and trains nothing. See /v1/evaluations/{job.id}/result.")
    return job


TheTraining = Annotated[JobRecord, Depends(_training)]
After = Annotated[str | None, Query(description="The id of the last item of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="Items a page.")]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="The same request with the same key returns the first job instead of making another.",
    ),
]
