"""A conversation from a row's columns: its messages, or a question and its answer, with what goes around them."""

import string
from dataclasses import replace
from typing import Any

from mixtune_data.rows.columns import find_column, plain_name
from mixtune_data.rows.content import Conversation
from mixtune_data.rows.fields import Fields
from mixtune_data.rows.flags import truth
from mixtune_data.rows.formatted import formatted_messages, without_end
from mixtune_data.rows.json_values import as_text, is_blank, structured
from mixtune_data.rows.message_parts import parse_content
from mixtune_data.rows.messages import Message, as_context, find_turns, parse_messages, with_tool_names
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.tools import parse_tools


def chat(fields: Fields) -> Conversation:
    """The column of messages. If they end before the answer, another column may hold it."""
    fields.open_request("messages")
    messages = parse_messages(fields.take("messages"), fields.keys)
    is_open = bool(messages) and messages[-1].role != "assistant"
    if is_open and fields.version > 1 and fields.column("answer"):
        messages += answered(fields.take("answer"), messages, fields)
    elif messages and fields.peek("answer") == messages[-1].content:
        fields.take("answer")
    return conversation("chat", messages, fields)


def exchange(format: str, prompt: str, answer: str, fields: Fields) -> Conversation:
    """Of the columns with these names."""
    fields.used.add(answer)
    history = parse_messages(fields.take("history") or [], fields.keys)
    value = fields.row[answer]
    is_quote = (quote := _quoted_answer(answer, value)) is not None
    if is_quote and fields.column("input") and isinstance(fields.row[prompt], str):
        question = as_text(fields.use(prompt))
        before = [Message("user", f"{as_text(fields.take('input'))}\n\n{question}")]
    else:
        before = asked(prompt, fields, value)
    after = answered(quote if is_quote else value, before, fields)
    if after and not after[-1].reasoning and isinstance(fields.peek("reasoning"), str):
        after[-1] = replace(after[-1], reasoning=fields.take("reasoning"))
    return conversation(format, history + before + after, fields)


def _quoted_answer(column: str, value: Any) -> str | None:
    """The first of the equally right answers that SQuAD and its kin list."""
    is_plural = plain_name(column) == "answers"
    value = structured(value) if is_plural else value
    if isinstance(value, dict) and "text" in value and (is_plural or "answer_start" in value):
        value = value["text"]
    elif not (is_plural and isinstance(value, list)) or find_turns(value):
        return None
    first = next(iter(value), "") if isinstance(value, list) else value
    return as_text(first.get("text", first) if isinstance(first, dict) else first)


def asked(column: str, fields: Fields, answer: Any = None) -> list[Message]:
    """A prompt as messages. Answers inside it are context."""
    fields.open_request("prompt")
    value = fields.use(column)
    if turns := find_turns(value):
        return as_context(parse_messages(turns, fields.keys))
    if isinstance(value, str) and fields.version > 1 and (messages := formatted_messages(value)):
        return as_context(messages)
    return [Message("user", prompt_text(value, fields, answer))]


def prompt_text(value: Any, fields: Fields, answer: Any = None) -> str:
    parts = [parse_content(value, fields.keys).text]
    if (extra := fields.take("input")) is not None:
        parts.append(parse_content(extra, fields.keys).text)
    if choices := _choices(fields, answer):
        parts.append(choices)
    return "\n\n".join(parts)


def _choices(fields: Fields, answer: Any) -> str | None:
    """One a line, under the labels that the answer uses."""
    if (column := fields.column("choices")) is None:
        return None
    choices = structured(fields.use(column))
    if isinstance(choices, dict) and isinstance(choices.get("text"), list):
        choices = dict(zip(map(as_text, choices.get("label") or string.ascii_uppercase), choices["text"], strict=False))
    if isinstance(choices, dict):
        return "\n".join(f"{label}. {as_text(text)}" for label, text in choices.items())
    if not isinstance(choices, list):
        return as_text(choices)
    texts, written = [as_text(choice) for choice in choices], as_text(answer).strip()
    if written in texts or len(texts) > len(string.ascii_uppercase):
        return "\n".join(texts)
    if written.isdecimal():
        detail = f"The answer is the number {written}, and {column!r} may count from 0 or from 1."
        raise SkippedRowError("unclear_choice", f"{detail} Write the answer as a letter, or as the choice's text.")
    if all(text[:2] in (f"{label}.", f"{label})") for label, text in zip(string.ascii_uppercase, texts, strict=False)):
        return "\n".join(texts)
    return "\n".join(f"{label}. {text}" for label, text in zip(string.ascii_uppercase, texts, strict=False))


def answered(value: Any, before: list[Message], fields: Fields) -> list[Message]:
    """An answer as messages, without the prompt if it repeats that."""
    if turns := find_turns(value):
        messages = parse_messages(turns, fields.keys)
        if len(messages) > len(before) and [one.content for one in messages[: len(before)]] == [
            one.content for one in before
        ]:
            return messages[len(before) :]
        # A text that spells a whole dialogue may be what the model was asked to write.
        if messages[0].role == "assistant" or not isinstance(value, str):
            return messages
    if isinstance(value, str):
        is_closed = fields.version > 1 and value.rstrip().endswith(("|>", "_turn>", "｜>")) and _is_formatted(fields)
        return [Message("assistant", without_end(value) if is_closed else value)]
    return parse_messages([{"role": "assistant", "content": value}], fields.keys)


def _is_formatted(fields: Fields) -> bool:
    prompts = (fields.row.get(name) for name in fields.roles.candidates["prompt"])
    return any(isinstance(prompt, str) and formatted_messages(prompt) for prompt in prompts)


def conversation(format: str, messages: list[Message], fields: Fields) -> Conversation:
    messages = [message for message in messages if message.role != "system" or message.content.strip()]
    system = parse_content(fields.peek("system"), fields.keys).text
    if not any(message.role == "system" for message in messages):
        fields.take("system")
        if system := system or fields.source.system or "":
            messages.insert(0, Message("system", system))
    elif system == messages[0].content:
        fields.take("system")
    require_answer(messages)
    tools = parse_tools(fields.take("tools"))
    return Conversation(format, with_tool_names(messages), tools, _template_args(fields))


def require_answer(messages: list[Message]) -> None:
    answers = [message for message in messages if message.is_answer]
    if not answers and messages and messages[-1].role == "assistant":
        raise SkippedRowError("marked", "Every answer is marked as not to be trained.")
    if not answers:
        raise SkippedRowError("no_answer", "The conversation has no assistant message to train.")
    if any(not message.content.strip() and not message.calls for message in answers):
        raise SkippedRowError("empty_answer", "An assistant message is empty.")
    if any(message.role == "user" and not message.content.strip() for message in messages):
        raise SkippedRowError("empty_prompt", "A user message is empty.")


def _template_args(fields: Fields) -> dict[str, Any]:
    arguments = structured(fields.take("template_args") or {})
    if not isinstance(arguments, dict):
        raise SkippedRowError("invalid_template_args", "The chat template's arguments are no JSON object.")
    arguments = {name: value for name, value in arguments.items() if value is not None}
    for name in ("reasoning_effort", "enable_thinking") if fields.version > 1 else ():
        if (column := find_column(name, fields.row)) and not is_blank(value := fields.use(column)):
            arguments.setdefault(name, value if truth(value) is None else truth(value))
    return arguments


def last_answer_only(whole: Conversation) -> Conversation:
    last = max(index for index, message in enumerate(whole.messages) if message.is_answer)
    return replace(whole, messages=as_context(whole.messages[:last]) + whole.messages[last:])
