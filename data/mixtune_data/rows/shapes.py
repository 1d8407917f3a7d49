"""What a row holds, decided row by row. Every key is used, judged as a flag, or reported as unused."""

from dataclasses import replace
from typing import Any, NamedTuple

from mixtune.spec import SourceSpec
from mixtune_data.rows import conversations
from mixtune_data.rows.columns import columns_advice, find_column, is_metadata, plain_name, template_parts
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape, TokenIds
from mixtune_data.rows.fields import Fields, inner_rows
from mixtune_data.rows.formatted import formatted_messages
from mixtune_data.rows.json_values import as_text, is_blank
from mixtune_data.rows.message_parts import parse_content
from mixtune_data.rows.messages import SPEAKERS, find_turns, parse_messages
from mixtune_data.rows.objectives import for_objective, row_verdict
from mixtune_data.rows.pairs import is_pair, pair
from mixtune_data.rows.record import Row, SkippedRowError
from mixtune_data.rows.token_ids import has_targets, token_ids

_DEEPEST_NESTING = 3
_CORPUS_COLUMNS = {"url", "meta", "metadata"}
_DOCUMENT_COLUMNS = _CORPUS_COLUMNS | {"source", "title", "author", "license", "dump"}
_SHORT_TEXT, _SHORT_CLASS = 1000, 60


class RowContent(NamedTuple):
    shapes: list[Shape]
    """Several if the row lists answers to one prompt."""
    unused: list[str]
    holds_json: bool
    maybe_class: tuple[str, str, str] | None = None
    """Of a short text with one unknown column beside it: the two columns, and the second's value."""
    group: str | None = None
    """Its value in the source's `group_by` column."""


def read_row(row: Row, source: SourceSpec, *, has_template: bool, version: int, depth: int = 0) -> RowContent:
    """`version` is the plan's. Version 1 knows fewer names, and no flags but a message's weight."""
    fields = Fields(row, source, version)
    if (shape := _shape(fields, has_template)) is None:
        if version == 1 or depth == _DEEPEST_NESTING or not (rows := inner_rows(fields)):
            raise _why_unusable(fields)
        inner = [read_row(one, source, has_template=has_template, version=version, depth=depth + 1) for one in rows]
        shapes, group = [shape for one in inner for shape in one.shapes], _group(row, fields) or inner[0].group
        return RowContent(shapes, inner[0].unused, inner[0].holds_json, group=group)
    group = _group(row, fields)
    if source.min_chars and _characters(shape) < source.min_chars:
        raise SkippedRowError("too_short", f"The row has fewer than min_chars ({source.min_chars}) characters.")
    shapes = [shape] if version == 1 else for_objective(shape, row_verdict(shape, fields), source)
    return RowContent(
        shapes, [*fields.spare(), *fields.keys.unused], fields.keys.holds_json, _maybe_class(shape, fields), group
    )


def _group(row: Row, fields: Fields) -> str | None:
    """Also from a column that the source ignores."""
    if (wanted := fields.source.group_by) is None:
        return None
    column = fields.find(wanted)
    value = row.get(find_column(wanted, row) or wanted) if column is None else fields.use(column)
    return None if is_blank(value) else as_text(value).strip()


def _shape(fields: Fields, has_template: bool) -> Shape | None:
    source, given, has = fields.source, fields.source.columns, fields.roles.candidates
    if source.template is not None:
        return _with_answer_marker(_from_template(fields, source.template), source)
    wanted = source.format
    if wanted == "auto" and not (given.prompt or given.answer) and has["text"] and given.text:
        wanted = "text"
    if {given.label, given.chosen, given.rejected} & {*fields.roles.missing}:
        return None
    if wanted != "text" and is_pair(fields):
        return pair(fields)
    names_exchange = (given.prompt or given.answer) and not given.messages
    prompt, answer = fields.column("prompt"), fields.column("answer")
    awaits_answer = fields.version > 1 and answer and not prompt and not given.prompt
    if wanted in ("auto", "chat") and _has_messages(fields) and (not names_exchange or awaits_answer):
        return conversations.chat(fields)
    if wanted != "text" and prompt and answer:
        is_raw = plain_name(answer) == "completion" and not has_template and not find_turns(fields.row[prompt])
        if wanted == "completion" or (wanted == "auto" and is_raw):
            start = conversations.prompt_text(fields.use(prompt), fields, fields.row[answer])
            return Passage("completion", start + as_text(fields.use(answer)), len(start))
        return conversations.exchange("prompt", prompt, answer, fields)
    if wanted == "auto" and fields.column("ids") and (has_targets(fields) or not fields.column("text")):
        return token_ids(fields)
    half_exchange = wanted != "text" and (prompt or answer) and has["prompt"] and has["answer"]
    if half_exchange or (names_exchange and fields.version == 1):
        return None
    if wanted in ("auto", "prompt") and (classified := _classified(fields)):
        return classified
    return _text(fields) if wanted in ("auto", "text") and fields.column("text") and not names_exchange else None


def _has_messages(fields: Fields) -> bool:
    """`contents` is Gemini's name for them, and a corpus's for its text."""
    column = fields.column("messages")
    is_unsure = column is not None and plain_name(column) == "contents" and not fields.source.columns.messages
    return column is not None and (not is_unsure or bool(find_turns(fields.row[column])))


def _classified(fields: Fields) -> Conversation | None:
    """A text with its class, unless the row is a corpus's document or the source asks for text."""
    source, has = fields.source, fields.roles.candidates
    if source.replay or source.answer_markers or source.train_on == "all" or fields.roles.missing:
        return None
    text = fields.column("prompt") if source.columns.prompt else fields.column("classified")
    if text is None:
        # A question with only `label: true` beside it has lost its answer.
        text, roles = fields.column("prompt"), ["class"] * (not isinstance(fields.peek("class"), bool))
    else:
        names = {plain_name(name) for name in fields.row}
        roles = ["answer", *["class"] * (not names & _CORPUS_COLUMNS), *["topic"] * (not names & _DOCUMENT_COLUMNS)]
    if text is None or (role := next((role for role in roles if has[role]), None)) is None:
        return None
    if find_turns(fields.row[text]) or len(formatted_messages(as_text(fields.row[text])) or ()) > 1:
        return None
    if (answer := fields.column(role)) is None:
        advice = " If it is in all rows, set `format: text` in the source." * (text in has["text"])
        raise SkippedRowError("empty_answer", f"The column {has[role][0]!r} is empty.{advice}")
    return conversations.exchange("label", text, answer, fields)


def _text(fields: Fields) -> Shape:
    source, column, value = fields.source, fields.column("text"), fields.take("text")
    if fields.version == 1 or source.format == "text" or source.answer_markers:
        return _with_answer_marker(Passage("text", as_text(value)), source)
    if turns := find_turns(value):
        return conversations.conversation("chat", parse_messages(turns, fields.keys), fields)
    if isinstance(value, str) and len(messages := formatted_messages(value) or []) > 1:
        return conversations.conversation("chat", messages, fields)
    if plain_name(as_text(fields.row.get("role"))) in SPEAKERS and not source.replay:
        detail = "The row is one message. Put all messages of a conversation in one row, as a list under 'messages'."
        raise SkippedRowError("invalid_messages", detail)
    if isinstance(value, list) and all(isinstance(paragraph, str) for paragraph in value):
        detail = f"The column {column!r} holds a list of texts. Join them into one, or give each a row of its own."
        raise SkippedRowError("not_text", detail)
    return Passage("text", parse_content(value, fields.keys).text)


def _maybe_class(shape: Shape, fields: Fields) -> tuple[str, str, str] | None:
    source = fields.source
    is_guess = source.format == "auto" and not (source.columns.text or source.template or source.replay)
    if not (is_guess and isinstance(shape, Passage) and not shape.answer_start and len(shape.text) < _SHORT_TEXT):
        return None
    spare = {name: value for name, value in fields.spare().items() if not is_metadata(name)}
    if len(spare) != 1 or any(plain_name(name) in _DOCUMENT_COLUMNS for name in fields.row):
        return None
    ((name, value),) = spare.items()
    is_class = isinstance(value, str) and len(value) < _SHORT_CLASS and value[0].isalpha()
    return (fields.roles.candidates["text"][0], name, value) if is_class else None


def _why_unusable(fields: Fields) -> SkippedRowError:
    source, has = fields.source, fields.roles.candidates
    advice = columns_advice(fields.names, source)
    if fields.roles.missing:
        return SkippedRowError("missing_column", f"The row has no column {fields.roles.missing[0]!r}. {advice}")
    if source.format != "text" and has["prompt"] and has["answer"]:
        role = "answer" if fields.column("prompt") else "prompt"
        return SkippedRowError(f"empty_{role}", f"The column {has[role][0]!r} is empty.")
    if source.format in ("auto", "chat") and has["messages"] and not fields.column("messages"):
        return SkippedRowError("no_answer", f"The column {has['messages'][0]!r} is empty.")
    if source.format in ("auto", "text") and has["text"] and not fields.column("text"):
        return SkippedRowError("empty_text", f"The column {has['text'][0]!r} is empty.")
    if lists := [name for name, value in fields.row.items() if _holds_rows(value)]:
        detail = f"The rows seem to be inside {lists[0]!r}. Save that list as the whole file, or each row on a line."
        return SkippedRowError("unknown_columns", detail)
    what = "text, conversation or question with its answer"
    if source.format != "auto":
        what = f"columns for format: {source.format}"
    return SkippedRowError("unknown_columns", f"The row has no {what}. {advice}")


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not find_turns(value)


def _from_template(fields: Fields, template: str) -> Passage:
    text, literals, filled = "", [], False
    for literal, wanted in template_parts(template):
        literals.append((len(text), len(text) + len(literal)))
        text += literal
        if wanted is None:
            continue
        if (column := fields.find(wanted)) is None:
            names = ", ".join(map(repr, fields.names))
            raise SkippedRowError("missing_column", f"template names {wanted!r}, but the row's columns are {names}.")
        value = fields.use(column)
        if is_blank(value) and column in fields.roles.candidates["answer"]:
            raise SkippedRowError("empty_answer", f"The column {column!r} is empty.")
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


def _characters(shape: Shape) -> float:
    match shape:
        case Passage():
            return len(shape.text.strip())
        case Preference():
            return max(map(_characters, shape.sides))
        case TokenIds():
            return float("inf")
    return sum(len(message.content.strip()) for message in shape.messages)
