"""OpenAI's routes for chat, with a team's own models."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import from_json

from mixtune.client.objects import Page, PendingExport
from mixtune.errors import UserError
from mixtune.runs.chat import Piece
from mixtune.runs.storage import Location
from mixtune_service.api.bodies import documented_body, read_body, validated
from mixtune_service.api.context import Service, TheCaller, TheService, TheStore
from mixtune_service.api.errors import refusal_response
from mixtune_service.api.results import exported, model_or_export
from mixtune_service.chat.models import Named, look_up, names_of, target_of
from mixtune_service.chat.relay import ModelLoading, pieces_of
from mixtune_service.chat.replicas import reach
from mixtune_service.openai import chat_objects
from mixtune_service.openai.chat_objects import ChatCompletion, ChatModel
from mixtune_service.openai.chat_requests import ChatRequest, supported_part, task_of
from mixtune_service.refusals import Unavailable

router = APIRouter(prefix="/v1", tags=["OpenAI's chat API"])

_LISTED_JOBS = 100
_ASKING_RAY = CapacityLimiter(4)  # A Ray that hangs must not take the threads of all other routes.
_STREAM = "text/event-stream"
_EXAMPLE = {"model": "job:job-5f3c9a1e7b2d4c60", "messages": [{"role": "user", "content": "When do you open?"}]}


@router.get("/models")
def list_models(caller: TheCaller, store: TheStore) -> Page[ChatModel]:
    """The results, checkpoints and base models of your team's latest 100 jobs. Those of older jobs answer too."""
    models: dict[str, Named] = {}
    with ThreadPoolExecutor(16) as pool:  # In a bucket, each job takes several requests.
        found = pool.map(partial(names_of, store=store), store.jobs.page(caller, limit=_LISTED_JOBS).items)
        for named in chain.from_iterable(found):
            if named.job.team == caller.team or not named.as_published:
                models.setdefault(named.name, named)
    return Page[ChatModel](data=list(map(chat_objects.model_object, models.values())))


@router.get("/models/{model:path}")
def get_model(
    model: Annotated[str, Path(examples=[_EXAMPLE["model"]])], caller: TheCaller, store: TheStore
) -> ChatModel:
    """One model. Asking does not load it."""
    return chat_objects.model_object(look_up(model, caller, store))


@router.post(
    "/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {_STREAM: {"schema": {"type": "string"}}}}},
    openapi_extra=documented_body(ChatRequest, _EXAMPLE),
)
async def create_chat_completion(
    request: Request,
    caller: TheCaller,
    service: TheService,
    wait: Annotated[int | None, Query(ge=0, le=3600, description="The most seconds to wait for the model.")] = None,
) -> Response:
    """Answers a conversation, whose prompt is rendered as in training.

    The first request loads the model on the cluster, and waits for that. One that gives up gets a 503 with the code
    `model_loading`, or `model_waiting` if no device is free; the loading goes on.
    """
    written = supported_part(_parsed(await read_body(request)))
    asked = validated(ChatRequest, written, "is not supported. Leave it out.")
    named = await to_thread.run_sync(look_up, asked.model, caller, service.store)
    export = None if named.step == 0 else await _export(named, service, request, wait)
    target = await to_thread.run_sync(target_of, named, export, service.store)
    find = partial(to_thread.run_sync, reach, target, service.store, service.cluster, limiter=_ASKING_RAY)
    pieces, head = pieces_of(task_of(asked, target.served, written), find, wait), chat_objects.heading(asked.model)
    begun = await _while_wanted(pieces, request, only_first=asked.stream)
    if not asked.stream:
        return JSONResponse(chat_objects.completion_object(head, begun).model_dump())
    events = _events(head, begun[0], pieces, with_usage=asked.stream_options.include_usage)
    return StreamingResponse(events, media_type=_STREAM, headers={"X-Accel-Buffering": "no"})


def _parsed(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise UserError(f"The body is not valid JSON: {error}.") from None


async def _export(named: Named, service: Service, request: Request, wait: int | None) -> Location:
    """The folder that a download of this model gives."""
    found = await to_thread.run_sync(model_or_export, named.job, service.store, False, named.step)
    wait = 300 if wait is None else wait
    folder = found if isinstance(found, Location) else await exported(found, named.job, service, request, wait)
    if isinstance(folder, PendingExport):
        raise ModelLoading(f"The model is loading. {folder.message}")
    return folder


async def _while_wanted(pieces: AsyncGenerator[Piece, None], request: Request, *, only_first: bool) -> list[Piece]:
    """Until a response has begun, nothing else notices that the client has hung up."""
    taken: list[Piece] = []

    async def take() -> None:
        async for piece in pieces:
            taken.append(piece)
            if only_first:
                return

    taking, hung_up = asyncio.create_task(take()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([taking, hung_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hung_up.cancel()
        taking.cancel()
    if not taking.done():
        raise Unavailable("The client has hung up.")
    taking.result()
    return taken


async def _events(
    head: dict[str, Any], first: Piece, others: AsyncGenerator[Piece, None], *, with_usage: bool
) -> AsyncIterator[str]:
    def events(piece: Piece) -> str:
        chunks = chat_objects.chunks_of(head, piece, with_usage=with_usage)
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    async with aclosing(others):
        yield events(first)
        try:
            async for piece in others:
                yield events(piece)
        except UserError as error:  # OpenAI's SDK raises on such an event.
            yield f"data: {bytes(refusal_response(error).body).decode()}\n\n"
        else:
            yield "data: [DONE]\n\n"
