"""A prompt with a chosen and a rejected answer. The prompt has a column, or is what both answers begin with."""

import os
import re
from dataclasses import replace
from typing import Any

from mixtune_data.rows.columns import ROLES, plain_name
from mixtune_data.rows.content import Passage, Preference
from mixtune_data.rows.conversations import answered, asked, conversation, prompt_text, require_answer
from mixtune_data.rows.fields import Fields
from mixtune_data.rows.flags import truth
from mixtune_data.rows.formatted import formatted_messages
from mixtune_data.rows.json_values import as_text
from mixtune_data.rows.messages import Message, as_context, find_turns, parse_messages, with_tool_names
from mixtune_data.rows.record import SkippedRowError


def is_pair(fields: Fields) -> bool:
    has, given, objective = fields.roles.candidates, fields.source.columns, fields.source.objective
    names_one_side = given.answer or given.text or plain_name(given.messages or "") in ROLES["chosen"]
    if names_one_side and not (given.chosen or given.rejected or objective in ("dpo", "kto")):
        return False
    if has["chosen"] and has["rejected"]:
        return not all(isinstance(fields.peek(role), bool) for role in ("chosen", "rejected"))
    # Beside an ordinary answer, `rejected` is the other answer or a flag.
    if (column := fields.column("rejected")) is None or not (has["messages"] or has["answer"]):
        return False
    return plain_name(column) != "rejected" or bool(given.rejected) or truth(fields.row[column]) is None


def pair(fields: Fields) -> Preference:
    role = "chosen" if fields.roles.candidates["chosen"] else "answer"
    for one in (role, "rejected"):
        if fields.column(one) is None and (names := fields.roles.candidates[one]):
            raise SkippedRowError("empty_answer", f"The column {names[0]!r} is empty.")
    chosen, rejected = fields.take(role), fields.take("rejected")
    if fields.source.format == "completion":
        prompt = prompt_text(fields.take("prompt"), fields) if fields.column("prompt") else ""
        return _text_pair(prompt, as_text(chosen), as_text(rejected))
    wholes = [_whole_chat(value, fields) for value in (chosen, rejected)]
    if wholes[0] and wholes[1]:
        for repeated in ("prompt", "messages"):
            fields.take(repeated)
        return _chat_pair(wholes[0], wholes[1], fields)
    if fields.column("messages"):
        fields.open_request("messages")
        before = parse_messages(fields.take("messages"), fields.keys)
        end = max((index for index, one in enumerate(before) if one.role != "assistant"), default=-1) + 1
        before, given = before[:end], before[end:]
        good = given if chosen is None else answered(chosen, before, fields)
        if fields.peek("prompt") in [one.content for one in before]:
            fields.take("prompt")
    elif column := fields.column("prompt"):
        before = parse_messages(fields.take("history") or [], fields.keys) + asked(column, fields)
        good = [] if chosen is None else answered(chosen, before, fields)
    elif names := fields.roles.candidates["prompt"]:
        raise SkippedRowError("empty_prompt", f"The column {names[0]!r} is empty.")
    else:
        return _text_pair("", as_text(chosen), as_text(rejected))
    return _chat_pair(before + good, wholes[1] or before + answered(rejected, before, fields), fields)


def _whole_chat(value: Any, fields: Fields) -> list[Message] | None:
    """The messages of a side that holds its own prompt."""
    if turns := find_turns(value):
        messages: list[Message] | None = parse_messages(turns, fields.keys)
    else:
        messages = formatted_messages(value, dialogue=True) if isinstance(value, str) else None
    return messages if messages and messages[0].role in ("system", "user") else None


def _chat_pair(chosen: list[Message], rejected: list[Message], fields: Fields) -> Preference:
    """What the two share is the prompt."""
    same = [one == other for one, other in zip(as_context(chosen), as_context(rejected), strict=False)]
    shared = same.index(False) if False in same else len(same)
    if shared == len(chosen) == len(rejected):
        raise tie()
    if any(not side[shared:] for side in (chosen, rejected)):
        raise SkippedRowError("no_answer", "One of the two conversations ends where the other's answer starts.")
    if any(side[shared].role != "assistant" for side in (chosen, rejected)):
        raise _no_shared_prompt()
    prompt = as_context(chosen[:shared])
    first = conversation("chat", prompt + chosen[shared:], fields)
    messages = first.messages[: shared - len(chosen)] + rejected[shared:]
    require_answer(messages)
    second = replace(first, messages=with_tool_names(messages))
    return Preference((first, second))


def _text_pair(prompt: str, chosen: str, rejected: str) -> Preference:
    if chosen == rejected:
        raise tie()
    start = len(prompt)
    if not prompt:
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        start = max((space.start() for space in re.finditer(r"\s+", shared)), default=0)
        if not shared[:start].strip():
            raise _no_shared_prompt()
    return Preference(tuple(Passage("completion", prompt + text, start) for text in (chosen, rejected)))


def tie() -> SkippedRowError:
    return SkippedRowError("tie", "The chosen and the rejected answer are the same.")


def _no_shared_prompt() -> SkippedRowError:
    return SkippedRowError(
        "no_shared_prompt",
        "The chosen and the rejected side do not answer the same prompt. If a column holds it, name that in the "
        "source: `columns: {prompt: NAME}`.",
    )
