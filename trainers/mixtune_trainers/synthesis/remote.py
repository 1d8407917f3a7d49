"""A writer behind an OpenAI-compatible URL."""

import asyncio
import json
from collections.abc import Sequence

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import require_judge
from mixtune.spec.synthesis import KEY_VARIABLE, SynthesisSpec
from mixtune_trainers.chat_server import ChatServer, NoReply
from mixtune_trainers.metrics.text import without_reasoning
from mixtune_trainers.synthesis.writer import Messages, Reply

_REQUESTS_AT_ONCE, _TRIES = 16, 6
_ABOUT_ONE_REQUEST = (400, 413, 422)


class RemoteWriter:
    at_once = 32

    def __init__(self, settings: SynthesisSpec, url: str, param: str) -> None:
        require_judge(url, f"{param}.url")
        self._settings, self._url, self._param = settings, url, param

    def replies(self, requests: Sequence[Messages], max_tokens: int, *, is_users_limit: bool = False) -> list[Reply]:
        options = {"max_completion_tokens": max_tokens} if is_users_limit else {}
        try:
            outcomes = asyncio.run(self._outcomes(requests, options))
            if outcomes and all(isinstance(outcome, NoReply) for outcome in outcomes):
                # If it refuses even this, the fault is not in the rows.
                (trial,) = asyncio.run(self._outcomes([[{"role": "user", "content": "Say yes."}]], options))
                if isinstance(trial, NoReply):
                    raise trial
        except NoReply as error:
            message = f"The model at {self._url} wrote nothing: {error}."
            if error.wait is not None:
                raise RunError(f"{message} What it wrote before is kept, and the same command goes on.") from None
            raise UserError(f"{message} Check its url, its model and {KEY_VARIABLE}.", self._param) from None
        return [Reply("", is_whole=False) if isinstance(outcome, NoReply) else outcome for outcome in outcomes]

    async def _outcomes(self, requests: Sequence[Messages], options: dict[str, int]) -> list[Reply | NoReply]:
        server = ChatServer(self._url, self._settings.model, KEY_VARIABLE, self._settings.timeout, _TRIES)
        places = asyncio.Semaphore(_REQUESTS_AT_ONCE)

        async def outcome(messages: Messages) -> Reply | NoReply:
            async with places:
                try:
                    return _reply(await server.reply(messages, **options))
                except NoReply as error:
                    if error.status in _ABOUT_ONE_REQUEST:
                        return error
                    raise

        try:
            async with server.client, asyncio.TaskGroup() as group:
                tasks = [group.create_task(outcome(messages)) for messages in requests]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]


def _reply(body: bytes) -> Reply:
    try:
        choice = json.loads(body)["choices"][0]
        text = without_reasoning(choice["message"]["content"] or "").encode(errors="ignore").decode()
        return Reply(text, is_whole=choice.get("finish_reason") not in ("length", "content_filter"))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NoReply("its reply is no chat completion") from None
