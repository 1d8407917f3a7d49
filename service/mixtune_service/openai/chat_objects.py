"""A replica's pieces as OpenAI's chat completion and its chunks, and a name as OpenAI's model. Pure."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from mixtune.client.objects import ApiObject
from mixtune.runs.chat import Piece
from mixtune_service.chat.models import Named


class ChatModel(ApiObject):
    object: Literal["model"] = "model"
    id: str
    created: int
    owned_by: str
    """The team."""
    job_id: str
    """mixtune's own, like the next: the job that made the model, or for a base the latest that started from it."""
    job_name: str | None


class CalledFunction(ApiObject):
    name: str
    arguments: str


class ToolCall(ApiObject):
    type: Literal["function"] = "function"
    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    function: CalledFunction


class AssistantMessage(ApiObject):
    role: Literal["assistant"] = "assistant"
    content: str | None
    tool_calls: list[ToolCall] | None


class Choice(ApiObject):
    index: int = 0
    message: AssistantMessage
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    logprobs: None = None


class TokenUsage(ApiObject):
    prompt_tokens: int
    completion_tokens: int
    """With the token that ended the turn."""
    total_tokens: int


class ChatCompletion(ApiObject):
    object: Literal["chat.completion"] = "chat.completion"
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: TokenUsage


def model_object(named: Named) -> ChatModel:
    job = named.job
    made = job.finished_at if named.step is None else None
    return ChatModel(
        id=named.name,
        created=int(made or job.created_at),
        owned_by=job.team,
        job_id=job.id,
        job_name=job.spec.get("name"),
    )


def heading(model: str) -> dict[str, Any]:
    """What all chunks of one completion have."""
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}


def completion_object(head: dict[str, Any], pieces: Sequence[Piece]) -> ChatCompletion:
    text, calls = "".join(piece.text for piece in pieces), _calls(pieces[-1])
    message = AssistantMessage(content=text or (None if calls else ""), tool_calls=calls or None)
    choice = Choice(message=message, finish_reason=pieces[-1].finish)
    return ChatCompletion(**head, choices=[choice], usage=_usage(pieces[-1]))


def chunks_of(head: dict[str, Any], piece: Piece, *, with_usage: bool) -> Iterator[dict[str, Any]]:
    envelope = {**head, "object": "chat.completion.chunk", **({"usage": None} if with_usage else {})}

    def chunk(delta: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
        return {**envelope, "choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]}

    if not piece.completion_tokens:
        yield chunk({"role": "assistant", "content": ""})
    if piece.text:
        yield chunk({"content": piece.text})
    for index, call in enumerate(_calls(piece)):
        yield chunk({"tool_calls": [{"index": index, **call.model_dump()}]})
    if piece.finish:
        yield chunk({}, piece.finish)
        if with_usage:
            yield {**envelope, "choices": [], "usage": _usage(piece).model_dump()}


def _calls(piece: Piece) -> list[ToolCall]:
    return [ToolCall(function=CalledFunction(name=call.name, arguments=call.arguments)) for call in piece.calls]


def _usage(last: Piece) -> TokenUsage:
    asked, made = last.prompt_tokens, last.completion_tokens
    return TokenUsage(prompt_tokens=asked, completion_tokens=made, total_tokens=asked + made)
