"""What a row holds: a document, a conversation, or a raw prompt with its completion. Decided row by row."""

from dataclasses import dataclass, field, replace
from typing import Any

from mixtune.spec import SourceSpec
from mixtune_data.rows.columns import ColumnRoles, column_roles, columns_advice, find_column, plain_name, template_parts
from mixtune_data.rows.json_values import as_text, is_blank
from mixtune_data.rows.messages import Message, parse_messages, parse_tools
from mixtune_data.rows.record import Row, SkippedRowError


@dataclass(frozen=True)
class Passage:
    """Text that is trained without a chat template."""

    format: str
    text: str
    answer_start: int = 0
    """The first character of the answer; 0 in plain text."""
    literals: tuple[tuple[int, int], ...] = ()
    """The spans that the source's `template` wrote. Only there does a control token's name mean the token."""


@dataclass(frozen=True)
class Conversation:
    format: str
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


Shape = Passage | Conversation


class _Fields:
    """A row's values by role. Remembers which columns were asked for."""

    def __init__(self, row: Row, roles: ColumnRoles) -> None:
        self.row, self.roles = row, roles
        self.used: set[str] = set()

    def column(self, role: str) -> str | None:
        for name in self.roles.candidates[role]:
            if name not in self.used and not is_blank(self.row[name]):
                return name
        return None

    def take(self, role: str) -> Any:
        if (name := self.column(role)) is None:
            return None
        self.used.add(name)
        return self.row[name]

    def unused(self) -> list[str]:
        return [name for name in self.roles.suspects if name not in self.used and not is_blank(self.row[name])]


def shape_of(row: Row, source: SourceSpec, *, has_template: bool) -> tuple[Shape, list[str]]:
    """The row's content, and the columns that look like part of it but were not used."""
    fields = _Fields(row, column_roles(tuple(row), source.columns))
    shape = _shape(fields, source, has_template)
    if source.min_chars and _characters(shape) < source.min_chars:
        raise SkippedRowError("too_short", f"The row has fewer than min_chars ({source.min_chars}) characters.")
    return shape, fields.unused()


def _shape(fields: _Fields, source: SourceSpec, has_template: bool) -> Shape:
    if source.template is not None:
        return _with_answer_marker(_from_template(fields, source.template), source)
    match _format(fields, source, has_template):
        case "text":
            return _with_answer_marker(Passage("text", as_text(fields.take("text"))), source)
        case "chat":
            return _conversation("chat", parse_messages(fields.take("messages")), fields, source)
        case "prompt":
            return _conversation("prompt", _exchange(fields), fields, source)
        case _:
            prompt = _prompt_text(fields.take("prompt"), fields)
            return Passage("completion", prompt + as_text(fields.take("answer")), len(prompt))


def _format(fields: _Fields, source: SourceSpec, has_template: bool) -> str:
    given, candidates = source.columns, fields.roles.candidates
    wanted = source.format
    if wanted == "auto" and not (given.prompt or given.answer) and candidates["text"] and given.text:
        wanted = "text"
    names_exchange = (given.prompt or given.answer) and not given.messages
    if wanted in ("auto", "chat") and fields.column("messages") and not names_exchange:
        return "chat"
    prompt, answer = fields.column("prompt"), fields.column("answer")
    if wanted != "text" and prompt and answer:
        is_raw = plain_name(answer) == "completion" and not has_template and not _holds_messages(fields.row[prompt])
        return "completion" if wanted == "completion" or (wanted == "auto" and is_raw) else "prompt"
    half_exchange = wanted != "text" and (prompt or answer) and candidates["prompt"] and candidates["answer"]
    if wanted in ("auto", "text") and fields.column("text") and not half_exchange and not names_exchange:
        return "text"
    raise _why_unusable(fields, source, wanted)


def _why_unusable(fields: _Fields, source: SourceSpec, wanted: str) -> SkippedRowError:
    candidates, names = fields.roles.candidates, tuple(fields.row)
    if find_column("chosen", names) and find_column("rejected", names) and not candidates["answer"]:
        detail = (
            "The row is a preference pair (chosen and rejected), and mixtune does no preference tuning. To train on "
            "the chosen side alone, add `columns: {answer: chosen}`, or `columns: {messages: chosen}` for whole chats."
        )
        return SkippedRowError("preference_pair", detail)
    if fields.roles.missing:
        detail = f"The row has no column {fields.roles.missing[0]!r}. {columns_advice(names, source)}"
        return SkippedRowError("missing_column", detail)
    if wanted != "text" and candidates["prompt"] and candidates["answer"]:
        role = "answer" if fields.column("prompt") else "prompt"
        return SkippedRowError(f"empty_{role}", f"The column {candidates[role][0]!r} is empty.")
    if wanted in ("auto", "chat") and candidates["messages"]:
        return SkippedRowError("no_answer", f"The column {candidates['messages'][0]!r} is empty.")
    if wanted in ("auto", "text") and candidates["text"]:
        return SkippedRowError("empty_text", f"The column {candidates['text'][0]!r} is empty.")
    if lists := [name for name, value in fields.row.items() if _holds_rows(value)]:
        detail = f"The rows seem to be inside {lists[0]!r}. Save that list as the whole file, or each row on a line."
        return SkippedRowError("unknown_columns", detail)
    what = "text, conversation or question with its answer" if wanted == "auto" else f"columns for format: {wanted}"
    return SkippedRowError("unknown_columns", f"The row has no {what}. {columns_advice(names, source)}")


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not _holds_messages(value)


def _holds_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool({"role", "from"} & value[0].keys())
    )


def _prompt_text(prompt: Any, fields: _Fields) -> str:
    extra = fields.take("input")
    return as_text(prompt) if extra is None else f"{as_text(prompt)}\n\n{as_text(extra)}"


def _exchange(fields: _Fields) -> list[Message]:
    history = parse_messages(fields.take("history") or [])
    prompt, answer = fields.take("prompt"), fields.take("answer")
    if _holds_messages(prompt):
        asked = [replace(message, context_only=message.role == "assistant") for message in parse_messages(prompt)]
    else:
        asked = [Message("user", _prompt_text(prompt, fields))]
    answered = parse_messages(answer) if _holds_messages(answer) else [Message("assistant", as_text(answer))]
    repeats_prompt = [message.content for message in answered[: len(asked)]] == [message.content for message in asked]
    return history + asked + (answered[len(asked) :] if repeats_prompt and len(answered) > len(asked) else answered)


def _conversation(format: str, messages: list[Message], fields: _Fields, source: SourceSpec) -> Conversation:
    messages = [message for message in messages if message.role != "system" or message.content.strip()]
    if not any(message.role == "system" for message in messages):
        if system := as_text(fields.take("system")) or source.system:
            messages.insert(0, Message("system", system))
    elif (column := fields.column("system")) and fields.row[column] == messages[0].content:
        fields.used.add(column)
    answers = [message for message in messages if message.is_answer]
    if not answers:
        raise SkippedRowError("no_answer", "The conversation has no assistant message to train.")
    if any(not message.content.strip() and not message.calls for message in answers):
        raise SkippedRowError("empty_answer", "An assistant message is empty.")
    if any(message.role == "user" and not message.content.strip() for message in messages):
        raise SkippedRowError("empty_prompt", "A user message is empty.")
    return Conversation(format, messages, parse_tools(fields.take("tools")))


def _from_template(fields: _Fields, template: str) -> Passage:
    text, literals, filled = "", [], False
    for literal, wanted in template_parts(template):
        literals.append((len(text), len(text) + len(literal)))
        text += literal
        if wanted is None:
            continue
        if (column := find_column(wanted, fields.row)) is None:
            names = ", ".join(map(repr, fields.row))
            raise SkippedRowError("missing_column", f"template names {wanted!r}, but the row's columns are {names}.")
        value = fields.row[column]
        if is_blank(value) and column in fields.roles.candidates["answer"]:
            raise SkippedRowError("empty_answer", f"The column {column!r} is empty.")
        fields.used.add(column)
        text += as_text(value)
        filled = filled or not is_blank(value)
    if not filled:
        raise SkippedRowError("empty_text", "Every column that template names is empty.")
    return Passage("text", text, literals=tuple(literals))


def _with_answer_marker(passage: Passage, source: SourceSpec) -> Passage:
    if not source.answer_markers:
        return passage
    # Of two markers that start at one place, the longer is meant.
    found = [(at, -len(marker)) for marker in source.answer_markers if (at := passage.text.find(marker)) >= 0]
    if not found:
        raise SkippedRowError("no_answer_marker", "The text holds none of the answer_markers.")
    at, minus_length = min(found)
    if not passage.text[at - minus_length :].strip():
        raise SkippedRowError("empty_answer", "Nothing follows the answer marker.")
    return replace(passage, answer_start=at - minus_length)


def _characters(shape: Shape) -> int:
    if isinstance(shape, Passage):
        return len(shape.text.strip())
    return sum(len(message.content.strip()) for message in shape.messages)
