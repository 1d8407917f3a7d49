"""Conversations in the forms that people store them, as one list of messages."""

import re
from dataclasses import dataclass, replace
from typing import Any

from mixtune_data.rows.columns import plain_name
from mixtune_data.rows.json_values import as_text, is_blank, parse_json, structured
from mixtune_data.rows.record import SkippedRowError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")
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


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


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
    """Its weight is 0: the model reads it and is not trained on it."""

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and not self.context_only


def parse_messages(value: Any) -> list[Message]:
    turns = structured(value)
    if isinstance(turns, dict) and turns and all(isinstance(column, list) for column in turns.values()):
        turns = [dict(zip(turns, fields, strict=False)) for fields in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        raise _invalid("The conversation is no list of messages")
    return _with_tool_names([message for turn in turns for message in _turn(structured(turn))])


def _invalid(problem: str) -> SkippedRowError:
    return SkippedRowError(
        "invalid_messages", f'{problem}. Write each message like {{"role": "user", "content": "..."}}.'
    )


def _turn(turn: Any) -> list[Message]:
    """One message, or the two of a question that is stored with its answer."""
    if isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
        if plain_name(turn[0]) in _ROLES:
            return [_message(turn[0], {"content": turn[1]})]
        return [Message("user", turn[0]), Message("assistant", turn[1])]
    if not isinstance(turn, dict):
        raise _invalid("A message is no object with a role")
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    if (role := _first(fields, _ROLE_KEYS)) is not None:
        return [_message(as_text(role), fields)]
    for asked, answered in _PAIR_KEYS:
        if asked in fields and answered in fields:
            system = [Message("system", as_text(fields["system"]))] if fields.get("system") else []
            return [*system, Message("user", _content(fields[asked])), Message("assistant", _content(fields[answered]))]
    raise _invalid(f"A message has no role, only {', '.join(map(repr, turn)) or 'nothing'}")


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def _message(written_role: str, fields: dict[str, Any]) -> Message:
    role = _ROLES.get(plain_name(written_role))
    if role is None:
        detail = f"The role {written_role[:60]!r} is unknown. Use system, user, assistant or tool."
        raise SkippedRowError("unknown_role", detail)
    content = _first(fields, _CONTENT_KEYS)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "call":
        role, content, calls = "assistant", None, content
    elif content is None and not calls:
        raise _invalid(f"A message of {written_role!r} has no content")
    return Message(
        role=role,
        content=_content(content),
        reasoning=as_text(_first(fields, _REASONING_KEYS)),
        calls=_tool_calls(calls) if calls else (),
        name=as_text(fields.get("name")) or None,
        call_id=as_text(fields.get("tool_call_id")) or None,
        context_only=_is_context_only(fields.get("weight", 1)),
    )


def _is_context_only(weight: Any) -> bool:
    written = as_text(weight).strip().lower()
    if not re.fullmatch(r"[01](\.0*)?|true|false", written):
        raise SkippedRowError("invalid_weight", f"A message has the weight {written[:20]}. Only 0 and 1 are possible.")
    return written[0] in "0f"


def _content(content: Any) -> str:
    """Text parts are joined. A list that is no list of parts, such as a tool's result, is JSON."""
    if not isinstance(content, list) or not any(map(_is_part, content)):
        return as_text(content)
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            kind = as_text(part.get("type", "other") if isinstance(part, dict) else part)[:40]
            raise SkippedRowError("not_text", f"A message has a part of type {kind}. Only text can be trained.")
        texts.append(text)
    return "".join(texts)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kinds = r"(\w+_)?(text|image|audio|video|file|document)(_url)?|tool_use|tool_result|thinking|refusal"
    return part.keys() == {"text"} or bool(re.fullmatch(kinds, str(part.get("type"))))


def _tool_calls(value: Any) -> tuple[ToolCall, ...]:
    try:
        calls = structured(value)
        return tuple(_tool_call(structured(call)) for call in (calls if isinstance(calls, list) else [calls]))
    except SkippedRowError as error:
        detail = error.detail.replace("The row is", "A tool call is")
        raise SkippedRowError("invalid_tool_call", detail) from None


def _tool_call(call: Any) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or is_blank(name):
        raise SkippedRowError("invalid_tool_call", "A tool call does not name its function.")
    arguments = function.get("arguments", function.get("parameters"))
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        raise SkippedRowError("invalid_tool_call", f"The arguments of the call to {name} are no JSON object.")
    return ToolCall(name, arguments, as_text(call.get("id")) or None)


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Some templates print the name of the tool that replied, which most data leaves to the call before."""
    open_calls: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.calls:
            open_calls = list(message.calls)
        elif message.role == "tool" and open_calls:
            call = next((call for call in open_calls if call.id == message.call_id), open_calls[0])
            open_calls.remove(call)
            messages[index] = replace(message, name=message.name or call.name, call_id=message.call_id or call.id)
    return messages


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Tool definitions in the form that chat templates expect."""
    tools = [] if is_blank(value) else structured(value)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise SkippedRowError("invalid_tools", "The tools are no list of JSON objects.")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]
