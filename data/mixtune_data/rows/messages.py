"""Conversations in the forms that people store them, as one list of messages."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from mixtune_data.rows.columns import ROLES, plain_name
from mixtune_data.rows.flags import SpareKeys
from mixtune_data.rows.json_values import as_text, structured
from mixtune_data.rows.message_parts import CALL_KEYS, filled, parse_content, pop_first
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tools import ToolCall, parse_calls

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
# The items of OpenAI's Responses have a type and no role.
_ITEMS = {"function_call": "call", "function_call_output": "tool", "reasoning": "reasoning"}
_ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PAIR_KEYS = (
    ("user", "assistant"),
    ("human", "assistant"),
    ("human", "gpt"),
    ("question", "answer"),
    ("input", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
)
_WRITTEN_ROLE = rf"""["'](?:{"|".join(_ROLE_KEYS)}|type)["']\s*:\s*["'](?:{"|".join(SPEAKERS)})["']"""
_WRITTEN_MESSAGES = re.compile(rf"""\s*(?:\[\s*)?\{{\s*(?=["']).*?{_WRITTEN_ROLE}""", re.DOTALL | re.IGNORECASE)
_WRITTEN_LIST = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from|content)["']""")


@dataclass(frozen=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    call_id: str | None = None
    context_only: bool = False
    """The model reads it and is not trained on it."""
    masked: tuple[tuple[int, int], ...] = ()
    """The spans of `content` that are context only."""

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and not self.context_only


def as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, context_only=True) if message.is_answer else message for message in messages]


def unpacked(value: Any) -> Any:
    """A cell that spells messages as the list or object that it spells. Any other value stays as it is."""
    if not (isinstance(value, str) and _WRITTEN_MESSAGES.match(value)):
        return value
    try:
        return structured(value)
    except SkippedRowError:
        if _WRITTEN_LIST.match(value):  # cut off, as a spreadsheet cuts a long cell
            raise
        return value


def find_turns(value: Any) -> list[Any] | None:
    """The messages that a value holds, bare or in a request's or a response's wrapping. None if it holds none."""
    value = unpacked(value)
    if isinstance(value, list):
        return value if value and _is_turn(value[0], any_role=True) else None
    if not isinstance(value, dict):
        return None
    if _is_turn(value, any_role=False):
        return [value]
    for key, inner in value.items():
        if key in ("choices", "candidates") and isinstance(inner, list) and len(inner) == 1:
            inner = inner[0]
        elif plain_name(key) not in (*ROLES["messages"], "message", "content", "body", "input", "output"):
            continue
        if not isinstance(inner, str) and (turns := find_turns(inner)):
            return turns
    return None


def _is_turn(turn: Any, *, any_role: bool) -> bool:
    if not isinstance(turn, dict):
        return False
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    if (role := pop_first(fields, *_ROLE_KEYS)) is None:
        return as_text(fields.get("type")) in _ITEMS and bool(fields.keys() & {"call_id", "arguments", "summary"})
    is_known = isinstance(role, str) and plain_name(role) in SPEAKERS
    has_content = fields.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"}
    return bool(has_content) and (is_known or (any_role and "role" in turn))


def parse_messages(value: Any, keys: SpareKeys) -> list[Message]:
    turns = structured(value)
    turns = find_turns(turns) or turns
    if isinstance(turns, dict) and turns and all(isinstance(column, list) for column in turns.values()):
        turns = [dict(zip(turns, fields, strict=False)) for fields in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        raise _invalid("The conversation is no list of messages")
    messages = [message for turn in turns for message in _turn(structured(turn), keys)]
    return messages if keys.version == 1 else _joined_turns(messages)


def _invalid(problem: str) -> SkippedRowError:
    return SkippedRowError(
        "invalid_messages", f'{problem}. Write each message like {{"role": "user", "content": "..."}}.'
    )


def _turn(turn: Any, keys: SpareKeys) -> list[Message]:
    """One message, or the two of a question that is stored with its answer."""
    if isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
        if plain_name(turn[0]) in SPEAKERS:
            return _messages(turn[0], {"content": turn[1]}, keys)
        return [Message("user", turn[0]), Message("assistant", turn[1])]
    if not isinstance(turn, dict):
        raise _invalid("A message is no object with a role")
    fields = filled(turn, keys)
    kind = as_text(fields.pop("type", None))
    if (role := pop_first(fields, *_ROLE_KEYS)) is not None:
        return _messages(as_text(role.get("role", role) if isinstance(role, dict) else role), fields, keys)
    if kind in _ITEMS:
        return _item(_ITEMS[kind], fields, keys)
    if plain_name(kind) in SPEAKERS:
        return _messages(kind, fields, keys)
    for asked, answered in _PAIR_KEYS:
        if asked in fields and answered in fields:
            system = [Message("system", as_text(text))] if (text := fields.pop("system", None)) else []
            question = _messages("user", {"content": fields.pop(asked)}, keys)
            return [*system, *question, *_messages("assistant", {"content": fields.pop(answered), **fields}, keys)]
    raise _invalid(f"A message has no role, only {', '.join(map(repr, fields)) or 'nothing'}")


def _item(role: str, fields: dict[str, Any], keys: SpareKeys) -> list[Message]:
    if role == "call":
        call = {key: fields.pop(key) for key in CALL_KEYS & fields.keys()}
        return _messages("assistant", {**fields, "tool_calls": call}, keys)
    if role == "tool":
        return _messages("tool", {"content": fields.pop("output", ""), **fields}, keys)
    parts = parse_content(fields.get("content") or fields.get("summary") or "", keys)
    return [Message("assistant", "", reasoning=parts.reasoning or parts.text)]


def _messages(written_role: str, fields: dict[str, Any], keys: SpareKeys) -> list[Message]:
    """Anthropic and Gemini put tools' results in a user's message. Here each is a message of its own."""
    role = SPEAKERS.get(plain_name(written_role))
    if role is None:
        detail = f"The role {written_role[:60]!r} is unknown. Use system, user, assistant or tool."
        raise SkippedRowError("unknown_role", detail)
    in_parts = next((key for key in _CONTENT_KEYS if key in fields), None) == "parts"
    written = pop_first(fields, *_CONTENT_KEYS)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role == "call":
        role, written, calls = "assistant", None, written
    elif written is None and not calls:
        raise _invalid(f"A message of {written_role!r} has no content")
    content = parse_content(written, keys, is_answer=role == "assistant", in_parts=in_parts)
    message = Message(
        role=role,
        content=content.text,
        reasoning=as_text(pop_first(fields, *_REASONING_KEYS)) or content.reasoning,
        calls=(*content.calls, *(parse_calls(calls) if calls else ())),
        name=as_text(fields.pop("name", None)) or None,
        call_id=as_text(pop_first(fields, "tool_call_id", "call_id")) or None,
        context_only=keys.forbid_training(fields, "message", is_answer=role == "assistant") or content.context_only,
        masked=tuple(content.masked),
    )
    results = [Message("tool", text, name=name, call_id=call_id) for text, name, call_id in content.results]
    if results and role == "assistant":
        raise _invalid("An assistant's message holds a tool's result")
    return results if results and not message.content.strip() else [*results, message]


def _joined_turns(messages: list[Message]) -> list[Message]:
    """An assistant's thought, text and calls are one turn, also when each is stored as a message."""
    turns: list[list[Message]] = []
    for message in messages:
        before = turns[-1][-1] if turns else None
        if before and before.role == message.role == "assistant":
            only_thought = bool(before.reasoning) and not before.content and not before.calls
            only_calls = bool(message.calls) and not message.content.strip() and not message.reasoning
            if only_thought or (only_calls and before.context_only == message.context_only):
                turns[-1].append(message)
                continue
        turns.append([message])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def _joined(turn: list[Message]) -> Message:
    return replace(
        next((message for message in turn if message.content), turn[-1]),
        reasoning="\n\n".join(message.reasoning for message in turn if message.reasoning),
        calls=tuple(itertools.chain.from_iterable(message.calls for message in turn)),
    )


def with_tool_names(messages: list[Message]) -> list[Message]:
    """Some templates print the name of the tool that replied, which most data leaves to the call before."""
    named, open_calls = [], list[ToolCall]()
    for message in messages:
        if message.calls:
            open_calls = list(message.calls)
        elif message.role == "tool" and open_calls:
            call = next((call for call in open_calls if call.id == message.call_id), open_calls[0])
            open_calls.remove(call)
            message = replace(message, name=message.name or call.name, call_id=message.call_id or call.id)
        named.append(message)
    return named
