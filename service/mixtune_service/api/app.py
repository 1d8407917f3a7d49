"""Puts the routes together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from mixtune import __version__
from mixtune.client.outside import RunReport
from mixtune.spec import EvaluationSpec, JobSpec
from mixtune_service.api import (
    chat,
    docs,
    evaluations,
    events,
    files,
    fine_tuning,
    further,
    inspections,
    jobs,
    operations,
    results,
    runs,
    secrets,
    specs,
    sweeps,
    synthesized,
    usage,
    webhooks,
)
from mixtune_service.api.context import Service
from mixtune_service.api.errors import DOCUMENTED, handle_errors
from mixtune_service.api.event_poller import EventPoller
from mixtune_service.api.local_only import LocalOnly
from mixtune_service.history import Histories
from mixtune_service.openai.chat_requests import ChatRequest
from mixtune_service.openai.requests import FineTuningRequest
from mixtune_service.web import pages

BODIES = (
    JobSpec,
    EvaluationSpec,
    jobs.ResumeRequest,
    events.EventReport,
    RunReport,
    FineTuningRequest,
    ChatRequest,
    results.PushRequest,
    secrets.SecretValue,
    specs.SpecEdit,
    usage.LimitsRequest,
    webhooks.WebhookRequest,
)
_UPLOADS_AT_ONCE = 64
_DESCRIPTION = """
Fine-tune open language models on a shared cluster.

Upload your data (`POST /v1/files`), post a spec that names it (`POST /v1/jobs`), follow the job's events, and download
the model. A key belongs to a team, which sees only its own files and jobs.
"""


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the schemas of the bodies that routes read themselves."""
        document = super().openapi()
        _, bodies = models_json_schema(
            [(model, "validation") for model in BODIES], ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"] = {**bodies["$defs"], **document["components"]["schemas"]}
        return document


def create_app(service: Service) -> FastAPI:
    poller = EventPoller(service.store, service.stopping)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.upload_threads = anyio.CapacityLimiter(_UPLOADS_AT_ONCE)
        watching = asyncio.create_task(poller.run())
        yield
        watching.cancel()

    app = _App(
        title="mixtune",
        version=__version__,
        description=_DESCRIPTION,
        lifespan=lifespan,
        responses=DOCUMENTED,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service, app.state.poller = service, poller
    app.state.meters = operations.PrometheusMetrics(service, poller)
    app.state.histories = Histories(service.store.events)
    app.include_router(events.streams)  # First, since it has the same path as the list of events.
    work = (files, jobs, runs, events, results, synthesized, evaluations, inspections, fine_tuning, chat, further)
    for part in (*work, sweeps, usage, webhooks, secrets, operations, specs, docs, pages):
        app.include_router(part.router)
    handle_errors(app)
    app.add_middleware(LocalOnly, keys=service.store.keys)
    app.add_middleware(operations.Timing, meters=app.state.meters)
    return app
