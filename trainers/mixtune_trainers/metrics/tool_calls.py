"""The tool calls in an answer, in the forms that common chat templates write, and whether they are the right ones."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from mixtune_trainers.metrics.figure import Case, Figure, Mean
from mixtune_trainers.metrics.json_answer import Fields, fields
from mixtune_trainers.metrics.text import final_text, without_reasoning

_NAME = r"([\w.-]{1,200})"
# A name, after which the arguments follow as one JSON object.
_NAME_THEN_JSON = re.compile(
    "|".join(
        (
            rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",  # Mistral
            rf"<function={_NAME}>(?=\s*\{{)",  # Llama 3.1, Functionary
            rf"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\s*```json",  # DeepSeek V3 and R1
            rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>",  # DeepSeek V3.1
            rf"<\|tool_call_begin\|>(?:functions\.)?{_NAME}:\d+<\|tool_call_argument_begin\|>",  # Kimi
            rf"to=functions\.{_NAME}[^{{]{{0,80}}<\|message\|>",  # gpt-oss
        )
    )
)
# A name, and a body in which each argument has its own tag.
_TAGGED = (
    (rf"<function={_NAME}>(?!\s*\{{)(.*?)</function>", r"<parameter=([^>]+)>(.*?)</parameter>"),  # Qwen3-Coder, Qwen3.5
    (
        rf'invoke name="{_NAME}">(.*?)</[^<>]*invoke>',  # MiniMax, DeepSeek V3.2
        r'parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>',
    ),
    (
        rf"<tool_call>\s*{_NAME}\s*((?:<arg_key>.*?)?)</tool_call>",  # GLM
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)
_GEMMA_CALL = re.compile(rf"call:{_NAME}(\{{.*?\}})(?:<tool_call\|>|<end_function_call>)", re.DOTALL)
_GEMMA_QUOTE = re.compile(r'<\|"\|>|<escape>')
_PYTHON_MARKS = re.compile(r"<\|(?:python_tag|python_start|python_end|tool_call_start|tool_call_end)\|>")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_DECODER = json.JSONDecoder()

IsText = Callable[[str, str], bool]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Fields


def score(cases: Sequence[Case]) -> dict[str, Figure]:
    """Calls may come in any order. Where the reference calls nothing, any answer that does not try to is right."""
    whole, names = [], []
    for case in cases:
        wanted, given = calls_in(case.reference), calls_in(case.answer)
        said = final_text(case.answer)
        fair = bool(wanted) or (bool(said) and not re.search(r"(?i)<[^<>]*tool.call|\[TOOL_CALLS|<function=", said))
        names.append(fair and sorted(call.name for call in wanted) == sorted(call.name for call in given))
        whole.append(names[-1] and all(wanted.count(call) == given.count(call) for call in wanted))
    return {"tool_call": Mean(whole), "tool_name": Mean(names)}


def calls_in(answer: str) -> list[Call]:
    with suppress(*_UNREADABLE):
        return [Call(name, fields(arguments)) for name, arguments in written_calls(answer)]
    return []


def written_calls(answer: str, is_text: IsText = lambda tool, argument: False) -> list[tuple[str, Any]]:
    """Each name with its arguments. A call that is cut off or malformed is none."""
    text = answer if "to=functions." in answer else without_reasoning(answer)
    for form in (_named_json, partial(_tagged, is_text=is_text), _gemma, _json_objects, _python):
        with suppress(*_UNREADABLE):
            if calls := list(form(text)):
                return calls
    return []


def _named_json(text: str) -> Iterator[tuple[str, Any]]:
    for found in _NAME_THEN_JSON.finditer(text):
        yield found[found.lastindex or 0], _unquoted(_DECODER.raw_decode(text[found.end() :].lstrip())[0])


def _tagged(text: str, is_text: IsText) -> Iterator[tuple[str, Any]]:
    """Values have no quotes, so only the tool's schema tells the text `3.10` from a number."""

    def read(name: str, key: str, value: str) -> Any:
        return value.removeprefix("\n").removesuffix("\n") if is_text(name, key) else _unquoted(value.strip())

    for call, argument in _TAGGED:
        for name, body in re.findall(call, text, re.DOTALL):
            yield name, {key: read(name, key, value) for key, value in re.findall(argument, body, re.DOTALL)}


def _gemma(text: str) -> Iterator[tuple[str, Any]]:
    """JSON with bare keys, and a token for a quote."""
    for name, body in _GEMMA_CALL.findall(text):
        parts = enumerate(_GEMMA_QUOTE.split(body))
        quoted = (json.dumps(part) if index % 2 else re.sub(r"([\w-]+):", r'"\1":', part) for index, part in parts)
        yield name, json.loads("".join(quoted))


def _json_objects(text: str) -> Iterator[tuple[str, Any]]:
    """Hermes, Qwen, SmolLM, Llama 3, older Mistral, Granite, Command R and OpenAI's own, whatever marks them."""
    end = 0
    for start in re.finditer(r'\{\s*"', text):
        if start.start() < end:
            continue
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except ValueError:
            continue
        for item in value["tool_calls"] if isinstance(value.get("tool_calls"), list) else [value]:
            call = item["function"] if isinstance(item, dict) and isinstance(item.get("function"), dict) else item
            keys = [key for key in ("arguments", "parameters") if key in call] if isinstance(call, dict) else []
            if keys and isinstance(name := call.get("name", call.get("tool_name")), str):
                yield name, _unquoted(call[keys[0]])


def _python(text: str) -> Iterator[tuple[str, Any]]:
    """`[name(key=value)]`, as Llama 3.2, Llama 4 and LFM write. It is parsed, never run."""
    code = ast.parse(final_text(_PYTHON_MARKS.sub("", text)), mode="eval").body
    for call in code.elts if isinstance(code, ast.List) else [code]:
        if isinstance(call, ast.Call) and not call.args:
            yield ast.unparse(call.func), {one.arg: ast.literal_eval(one.value) for one in call.keywords}


def _unquoted(value: Any) -> Any:
    """JSON that came as text."""
    with suppress(*_UNREADABLE):
        return json.loads(value)
    return value
