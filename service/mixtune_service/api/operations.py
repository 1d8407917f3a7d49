"""For operators: probes, Prometheus metrics, and the cluster's devices."""

import time
from typing import Literal, get_args

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from pydantic import BaseModel
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mixtune.client.objects import Cluster, DevicePool, JobStatus
from mixtune.cluster.capacity import UNLIMITED, Need, accelerators
from mixtune_service.api.context import Service, TheCaller, TheService
from mixtune_service.api.event_poller import EventPoller
from mixtune_service.refusals import Unavailable
from mixtune_service.scheduler.cluster import Capacity, ClusterUnavailable
from mixtune_service.store.records import ACTIVE

router = APIRouter(tags=["Operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class PrometheusMetrics:
    """No label names a team or a job, since `/metrics` needs no key."""

    def __init__(self, service: Service, poller: EventPoller) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "mixtune_http_request_seconds",
            "Time until the answer begins.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._jobs = Gauge("mixtune_jobs", "Jobs by status.", ["status"], registry=registry)
        for name, meaning, read in (
            ("mixtune_event_streams", "Open event streams.", lambda: poller.open_streams),
            ("mixtune_reconciled_timestamp_seconds", "End of the last pass.", lambda: service.reconciler.last_pass),
            ("mixtune_ray_up", "Whether Ray answers.", self._ray_answers),
        ):
            Gauge(name, meaning, registry=registry).set_function(read)

    def render(self) -> bytes:
        counts = self._service.store.jobs.counts()
        for status in get_args(JobStatus):
            self._jobs.labels(status).set(counts.get(status, 0))
        return generate_latest(self._registry)

    def _ray_answers(self) -> float:
        try:
            self._service.cluster.ping()
        except ClusterUnavailable:
            return 0
        return 1


class Timing:
    def __init__(self, app: ASGIApp, meters: PrometheusMetrics) -> None:
        self._app = app
        self._meters = meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        def record(status: int) -> None:
            # Only what a route declares becomes a label; a caller must not be able to invent new ones.
            route = scope.get("route")
            known = route is not None and scope["method"] in getattr(route, "methods", ())
            labels = (scope["method"], getattr(route, "path", "")) if known else ("other", "other")
            self._meters.requests.labels(*labels, status).observe(time.perf_counter() - started)

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                record(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, timed)
        except Exception:
            if scope["type"] == "http":
                record(500)
            raise


@router.get("/healthz")
async def check_health() -> Health:
    """The process is alive. Needs no key."""
    return Health()


@router.get("/readyz")
def check_readiness(service: TheService) -> Health:
    """The service can take requests: its database answers. Jobs queue while Ray is away. Needs no key."""
    if service.stopping.is_set():
        raise Unavailable("The service is shutting down.")
    service.store.database.ping()
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
def get_prometheus_metrics(request: Request) -> PlainTextResponse:
    """Counts and timings for Prometheus. Needs no key."""
    return PlainTextResponse(request.app.state.meters.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/cluster")
def get_cluster(_caller: TheCaller, service: TheService) -> Cluster:
    """Free and used devices, and how many jobs of all teams wait and run."""
    counts = service.store.jobs.counts()
    active = sum(counts.get(status, 0) for status in ACTIVE)
    return Cluster(devices=_pools(service.cluster.capacity()), queued_jobs=counts.get("queued", 0), active_jobs=active)


def _pools(capacity: Capacity) -> list[DevicePool]:
    """The CPUs, all GPUs together, and then each type of GPU."""
    named = accelerators([*capacity.nodes, *(group.resources for group in capacity.groups)])
    pools = []
    for need in (Need("cpu"), Need("gpu"), *(Need("gpu", name) for name in named)):
        total, used, ceiling = need.count(capacity.nodes), need.count(capacity.taken), capacity.ceiling(need)
        if ceiling:
            limit = None if ceiling >= UNLIMITED else ceiling
            pools.append(
                DevicePool(
                    kind=need.kind, accelerator=need.accelerator, total=total, used=used, free=total - used, limit=limit
                )
            )
    return pools
