"""A message's content: text, or a list of parts as OpenAI, Anthropic, Gemini and LLaMA-Factory write them."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixtune_data.rows.columns import plain_name
from mixtune_data.rows.flags import SpareKeys, flag_kind
from mixtune_data.rows.json_values import as_text
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tools import ToolCall, parse_calls

_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_response", "function_response", "function_call_output")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking", "summary_text", "reasoning_text")
_MEDIA = ("inline_data", "file_data")
_TYPES = re.compile(
    "|".join([r"(\w+_)?(text|image|audio|video|file|document)(_url)?|refusal", *_CALLS, *_RESULTS, *_THOUGHTS])
)
_WRAPPING = {"finish_reason", "stop_reason", "usage", "logprobs"}
CALL_KEYS = {"id", "call_id", "name", "function", "arguments", "parameters", "args", "input"}
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "refusal")


class ToolResult(NamedTuple):
    content: str
    name: str | None
    call_id: str | None


@dataclass
class Content:
    text: str = ""
    masked: list[tuple[int, int]] = field(default_factory=list)
    """The spans of `text` that are not to be trained."""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    context_only: bool = False


def filled(mapping: dict[str, Any], keys: SpareKeys) -> dict[str, Any]:
    """By plain names, without nulls, which a table with one schema for all rows is full of."""
    return keys.without_ignored({plain_name(key): value for key, value in mapping.items() if value is not None})


def parse_content(value: Any, keys: SpareKeys, *, is_answer: bool = False, in_parts: bool = False) -> Content:
    """A list or object that holds no parts, such as a tool's result or a structured answer, is JSON."""
    if isinstance(value, str):
        return Content(value)
    if isinstance(value, dict) and isinstance(value.get("parts"), list):
        value, in_parts = value["parts"], True
    if isinstance(value, dict) and _is_wrapped_text(value):
        value, in_parts = [value], True
    if not isinstance(value, list) or not (in_parts or any(map(_is_part, value))):
        keys.holds_json |= is_answer and isinstance(value, dict | list)
        return Content(as_text(value))
    content, texts, length, forbidden = Content(), [], 0, []
    for part in value:
        fields = filled(part, keys) if isinstance(part, dict) else {"text": as_text(part)}
        text = _take(fields, content, keys)
        forbidden.append(keys.forbid_training(fields, "part", is_answer=is_answer))
        if forbidden[-1]:
            content.masked.append((length, length + len(text)))
        texts.append(text)
        length += len(text)
    content.text, content.context_only = "".join(texts), bool(forbidden) and all(forbidden)
    if not content.context_only and any(start == end for start, end in content.masked):
        detail = "A call or a thought is marked as not to be trained, and the rest of its message is not."
        raise SkippedRowError("invalid_messages", f"{detail} Give that part a message of its own.")
    return content


def _is_wrapped_text(value: dict[str, Any]) -> bool:
    own = [key for key in value if key not in _WRAPPING and flag_kind(key) not in ("train", "omit")]
    own = [key for key in own if (key, value[key]) != ("type", "text")]
    return own in (["text"], ["content"]) and isinstance(value[own[0]], str)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    names = {plain_name(key) for key, value in part.items() if value is not None}
    is_text = {name for name in names if flag_kind(name) not in ("train", "omit")} - {"thought"} == {"text"}
    return is_text or bool(names & {*_CALLS, *_RESULTS, *_MEDIA} or _TYPES.fullmatch(str(part.get("type"))))


def _take(fields: dict[str, Any], content: Content, keys: SpareKeys) -> str:
    """Moves what the part holds out of `fields`: a call, result or thought into `content`. Returns its text."""
    # Gemini names a part's kind by its only key.
    kind = as_text(fields.pop("type", None)) or next(
        (key for key in (*_CALLS, *_RESULTS, *_MEDIA) if key in fields), ""
    )
    if kind in _CALLS:
        own = {key: fields.pop(key) for key in CALL_KEYS & fields.keys()}
        content.calls += parse_calls(fields.pop(kind, None) or fields.pop("value", None) or own)
        return ""
    if kind in _RESULTS:
        own = filled(fields.pop(kind), keys) if isinstance(fields.get(kind), dict) else fields
        output = pop_first(own, "content", "response", "output", "value", "text")
        name, call_id = pop_first(own, "name"), pop_first(own, "tool_use_id", "tool_call_id", "call_id", "id")
        content.results.append(
            ToolResult(parse_content(output, keys).text, as_text(name) or None, as_text(call_id) or None)
        )
        return ""
    text = pop_first(fields, *_TEXT_KEYS)
    if kind in _THOUGHTS or fields.pop("thought", None) is True:
        content.reasoning += as_text(text)
        return ""
    if not isinstance(text, str) or re.search("image|audio|video|file", kind):
        raise SkippedRowError(
            "not_text", f"A message has a part of type {kind[:40] or 'other'}. Only text can be trained."
        )
    return text


def pop_first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)
