"""Takes a task to its replica, waits for that to be ready, and brings the answer back."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import NoReturn

import anyio
import httpx2

from mixtune.errors import UserError
from mixtune.runs.chat import REPLY, Address, ChatTask, Failure, NotReady, Piece, Reply
from mixtune_service.refusals import Conflict, QueueFull, Refusal, Unavailable

_PAUSE_SECONDS = 0.3
_PATIENCE_SECONDS = {"loading": 300, "waiting": 15}
_TIMEOUT = httpx2.Timeout(5, read=3600)  # A task may be behind many others. The replica watches its own worker.


class ModelLoading(Unavailable):
    code = "model_loading"


class ModelWaiting(Unavailable):
    code = "model_waiting"


class ContextTooLong(Refusal):
    code = "context_length_exceeded"


async def pieces_of(
    task: ChatTask, reach: Callable[[], Awaitable[Address | NotReady]], wait: float | None
) -> AsyncGenerator[Piece, None]:
    """`wait` is the most seconds until the task is taken. Closing this stops the answer."""
    started, since, state = time.monotonic(), time.monotonic(), "loading"
    while True:
        reply: Address | Reply = await reach()
        if isinstance(reply, Address):
            async with aclosing(_replies(reply, task)) as replies:
                async for reply in replies:
                    if not isinstance(reply, Piece):
                        break
                    yield reply
        if isinstance(reply, Failure):
            _refuse(reply)
        if not isinstance(reply, NotReady):
            return
        if reply.state != state:
            since, state = time.monotonic(), reply.state
        usual = min(since + _PATIENCE_SECONDS[state], started + _PATIENCE_SECONDS["loading"])
        if time.monotonic() >= (usual if wait is None else started + wait):
            if state == "waiting":
                raise ModelWaiting(f"The model is waiting for its turn. {reply.message}")
            raise ModelLoading(f"The model is loading. {reply.message}")
        await anyio.sleep(_PAUSE_SECONDS)


async def _replies(address: Address, task: ChatTask) -> AsyncGenerator[Reply, None]:
    """Always ends with a last reply. A task that was not taken yet is safe to send to the next replica."""
    headers, is_taken = {"Authorization": f"Bearer {address.token}"}, False
    try:
        async with (
            httpx2.AsyncClient(headers=headers, timeout=_TIMEOUT, trust_env=False, verify=False) as http,
            http.stream("POST", f"{address.url}/answers", content=task.model_dump_json()) as response,
        ):
            async for line in response.raise_for_status().aiter_lines():
                reply = REPLY.validate_json(line)
                if isinstance(reply, Failure) and reply.cause == "lost" and not is_taken:
                    reply = NotReady(state="loading", message="Its replica has ended, and another starts.")
                is_taken = True
                yield reply
    except httpx2.HTTPError:
        if is_taken:
            yield Failure(cause="lost", message="The model's replica ended during the answer.")
        else:
            away = f"Its replica does not answer at {address.url}. The service must reach that port of Ray's head."
            yield NotReady(state="waiting", message=away)


def _refuse(failure: Failure) -> NoReturn:
    match failure.cause:
        case "request":
            raise UserError(failure.message, failure.param)
        case "too_long":
            raise ContextTooLong(failure.message, failure.param)
        case "model":
            raise Conflict(f"The model cannot be run. {failure.message}", "model")
        case "busy":
            raise QueueFull(f"{failure.message} Try later, or serve it with vLLM.")
        case "lost":
            raise Unavailable(f"{failure.message} Ask again.")
