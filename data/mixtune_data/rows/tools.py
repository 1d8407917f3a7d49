"""Tool calls and tool definitions, from each provider's form to the one that chat templates expect."""

from dataclasses import dataclass
from typing import Any

from mixtune_data.rows.columns import plain_name
from mixtune_data.rows.json_values import as_text, is_blank, structured
from mixtune_data.rows.record import SkippedRowError


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


def parse_calls(value: Any) -> tuple[ToolCall, ...]:
    try:
        calls = structured(value)
        return tuple(_call(structured(call)) for call in (calls if isinstance(calls, list) else [calls]))
    except SkippedRowError as error:
        detail = error.detail.replace("The row is", "A tool call is")
        raise SkippedRowError("invalid_tool_call", detail) from None


def _call(call: Any) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or is_blank(name):
        raise SkippedRowError("invalid_tool_call", "A tool call does not name its function.")
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments = structured(next((one for one in given if not is_blank(one)), {}))
    if not isinstance(arguments, dict):
        raise SkippedRowError("invalid_tool_call", f"The arguments of the call to {name} are no JSON object.")
    return ToolCall(name, arguments, as_text(call.get("call_id") or call.get("id") or call.get("toolUseId")) or None)


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = [] if is_blank(value) else structured(value)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise SkippedRowError("invalid_tools", "The tools are no list of JSON objects.")
    return [definition for tool in tools for definition in _definitions(tool)]


def _definitions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    for key, declared in tool.items():
        if plain_name(key) == "function_declarations":
            return parse_tools(declared)
    if "function" in tool or "name" not in tool:
        return [tool]
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if (key, value) != ("type", "function")
    }
    return [{"type": "function", "function": function}]
