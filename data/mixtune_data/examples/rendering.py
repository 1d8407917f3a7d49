"""Renders a conversation with a chat template, and finds where each message's own text went.

The template runs twice: on the messages as they are, and with a numbered mark at both ends of every piece of their
text. If the two results differ only by the marks, the marks give exact places, whatever the template did in between.
"""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from mixtune_data.examples.codec import TokenizerFacts
from mixtune_data.rows.messages import Message
from mixtune_data.rows.tools import ToolCall

_MARK = "\ufdd1"
_MARKS = re.compile(f"{_MARK}([0-9]+){_MARK}")
INLINE_REASONING = re.compile(r"(\s*<think>|)(.*)(</think>)(.*)", re.DOTALL)

PieceKind = Literal["content", "reasoning", "call"]


class TemplateRefusedError(Exception):
    """The template raised an error, or did not render the conversation faithfully."""


@dataclass(frozen=True)
class Style:
    """How messages are handed to a template. Templates disagree on each of these."""

    content_in_parts: bool = False
    system_in_user: bool = False
    empty_content: Literal["absent", "empty", "null"] = "absent"
    arguments_as_text: bool = False
    call_ids: bool = False


@dataclass(frozen=True)
class Setting:
    """What a template is given besides the messages."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)


class OwnText(NamedTuple):
    """A stretch of one message's own text. Its place is None if the template dropped it."""

    message: int
    kind: PieceKind
    place: tuple[int, int] | None


class Rendering(NamedTuple):
    text: str
    pieces: list[OwnText]


class Renderer:
    def __init__(self, facts: TokenizerFacts) -> None:
        # The sandbox of `apply_chat_template`. The public functions would not let us pin the date.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._template = _compile_jinja_template(facts.template)
        self._tool_template = _compile_jinja_template(facts.tool_template or facts.template)
        today = datetime.datetime.fromisoformat(facts.date)
        self._variables = {**facts.special_tokens, "strftime_now": today.strftime}

    def render(self, messages: Sequence[Message], setting: Setting, style: Style, *, prompt: bool = False) -> Rendering:
        """With `prompt`, the text ends as it does when the model is asked for the next answer."""
        pieces: list[tuple[int, PieceKind]] = []

        def mark(message: int, kind: PieceKind, text: str) -> str:
            # Inside the outer whitespace, which many templates trim.
            if not (core := text.strip()):
                return text
            start, number = len(text) - len(text.lstrip()), 2 * len(pieces)
            pieces.append((message, kind))
            return f"{text[:start]}{_MARK}{number}{_MARK}{core}{_MARK}{number + 1}{_MARK}{text[start + len(core) :]}"

        text = self._run(messages, setting, style, prompt)
        marked = [_marked(message, index, mark) for index, message in enumerate(messages)]
        unmarked, places = _without_marks(self._run(marked, setting, style, prompt))
        if unmarked != text:
            raise TemplateRefusedError("it rewrites the text of a message, so the answers cannot be told from the rest")
        return Rendering(text, [OwnText(*piece, _place(places, number)) for number, piece in enumerate(pieces)])

    def _run(self, messages: Sequence[Message], setting: Setting, style: Style, prompt: bool) -> str:
        template = self._tool_template if setting.tools else self._template
        variables = {"documents": None} | setting.arguments | self._variables | {"tools": setting.tools or None}
        handed = [_handed(message, style) for message in _restyled(messages, style)]
        try:
            return str(template.render(variables, messages=handed, add_generation_prompt=prompt))
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRefusedError(f"it says: {_MARKS.sub('', str(error))[:300].rstrip('.')}") from None


def _marked(message: Message, index: int, mark: Callable[[int, PieceKind, str], str]) -> Message:
    reasoning = mark(index, "reasoning", message.reasoning)
    has_thoughts = message.role == "assistant" and "</think>" in message.content
    if has_thoughts and (parts := INLINE_REASONING.fullmatch(message.content)):
        content = parts[1] + mark(index, "reasoning", parts[2]) + parts[3] + mark(index, "content", parts[4])
    else:
        content = mark(index, "content", message.content)
    calls = tuple(ToolCall(mark(index, "call", call.name), call.arguments, call.id) for call in message.calls)
    return Message(message.role, content, reasoning, calls, message.name, message.call_id)


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    parts = _MARKS.split(marked)
    places: dict[int, int] = {}
    at = 0
    for text, number in zip(parts[::2], parts[1::2], strict=False):
        at += len(text)
        places.setdefault(int(number), at)
    return "".join(parts[::2]), places


def _place(places: dict[int, int], piece: int) -> tuple[int, int] | None:
    start, end = places.get(2 * piece), places.get(2 * piece + 1)
    return None if start is None or end is None else (start, end)


def _restyled(messages: Sequence[Message], style: Style) -> Sequence[Message]:
    if style.system_in_user:
        messages = _system_in_user(messages)
    return with_call_ids(messages) if style.call_ids else messages


def _system_in_user(messages: Sequence[Message]) -> list[Message]:
    folded: list[Message] = []
    for message in messages:
        while message.role == "user" and folded and folded[-1].role == "system":
            message = replace(message, content=f"{folded.pop().content}\n\n{message.content}")
        folded.append(message)
    return folded


def with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Ids of nine letters and digits, which is the strictest that templates ask for."""
    numbered: list[Message] = []
    waiting: list[tuple[str | None, str]] = []
    count = 0
    for message in messages:
        if message.calls:
            waiting = [(call.id, f"call{count + index:05d}") for index, call in enumerate(message.calls)]
            count += len(waiting)
            calls = tuple(replace(call, id=new) for call, (_, new) in zip(message.calls, waiting, strict=True))
            message = replace(message, calls=calls)
        elif message.role == "tool" and waiting:
            ids = next((ids for ids in waiting if ids[0] == message.call_id), waiting[0])
            waiting.remove(ids)
            message = replace(message, call_id=ids[1])
        numbered.append(message)
    return numbered


def _handed(message: Message, style: Style) -> dict[str, Any]:
    content = [{"type": "text", "text": message.content}] if style.content_in_parts else message.content
    handed: dict[str, Any] = {"role": message.role, "content": content}
    if message.calls:
        handed["tool_calls"] = [_handed_call(call, style) for call in message.calls]
        if not message.content and style.empty_content == "absent":
            del handed["content"]
        elif not message.content and style.empty_content == "null":
            handed["content"] = None
    if message.reasoning:
        handed["reasoning_content"] = handed["thinking"] = message.reasoning
    if message.name:
        handed["name"] = message.name
    if message.call_id:
        handed["tool_call_id"] = message.call_id
    return handed


def _handed_call(call: ToolCall, style: Style) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.arguments_as_text else call.arguments
    identity = {"id": call.id} if call.id else {}
    return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}
