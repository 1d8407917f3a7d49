"""Which column plays which role, whatever its case and spacing."""

import functools
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from mixtune.errors import UserError
from mixtune.spec import Columns, SourceSpec

# For each role, the names that mean it, best first.
ROLES = {
    "messages": ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "chat"),
    "system": ("system", "system_prompt", "system_message"),
    "prompt": ("instruction", "question", "prompt", "query", "problem", "user", "input"),
    "input": ("input", "context"),
    "answer": ("output", "response", "answer", "completion", "solution", "assistant", "reply"),
    "text": ("text", "content", "document"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
_CONVERSATION_WORDS = {name for names in ROLES.values() for name in names} | {
    *("reasoning", "rationale", "explanation", "thinking", "thought", "cot"),
    *("choices", "options", "passage", "chosen", "rejected", "target", "label"),
}


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Best Answer: ` and `bestAnswer` as `best_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold())) or column


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """The column of that very name, or else one that differs in case and spacing only."""
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


@dataclass(frozen=True)
class ColumnRoles:
    candidates: dict[str, tuple[str, ...]]
    """For each role the columns that could play it. A row uses the first that it fills."""
    suspects: tuple[str, ...]
    """The columns that look like part of a conversation, and so must be used or reported."""
    missing: tuple[str, ...]
    """The names in the source's `columns` that the row lacks."""


@functools.lru_cache(maxsize=1024)
def column_roles(names: tuple[str, ...], given: Columns) -> ColumnRoles:
    asked = {role: column for role, column in given.model_dump().items() if column is not None}
    found = {role: find_column(column, names) for role, column in asked.items()}
    free = [name for name in names if name not in found.values()]
    candidates = {
        role: tuple(filter(None, [found[role]] if role in asked else (find_column(alias, free) for alias in aliases)))
        for role, aliases in ROLES.items()
    }
    missing = tuple(asked[role] for role, column in found.items() if column is None)
    return ColumnRoles(candidates, tuple(filter(_looks_conversational, names)), missing)


def _looks_conversational(column: str) -> bool:
    last_word = plain_name(column).rstrip("0123456789_").rpartition("_")[2]
    return bool({last_word, last_word.removesuffix("s")} & _CONVERSATION_WORDS)


@functools.cache
def template_parts(template: str) -> list[tuple[str, str | None]]:
    """A source's `template` as pairs of literal text and the column that follows it."""
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"template cannot be read ({error}). Write a literal brace twice: {{{{ or }}}}.") from None
    if any(column == "" or form or conversion for _, column, form, conversion in parsed):
        raise UserError("template takes only column names in braces. Write a literal brace twice: {{ or }}.")
    if not any(column for _, column, _, _ in parsed):
        raise UserError('template names no column. Put names in braces, as in "Question: {question}".')
    return [(literal, column) for literal, column, _, _ in parsed]


def is_header(cells: tuple[str, ...], source: SourceSpec) -> bool:
    """Whether these cells of a table name enough columns to make an example."""
    if source.template is not None:
        return all(find_column(column, cells) for _, column in template_parts(source.template) if column)
    roles = column_roles(cells, source.columns)
    has = roles.candidates
    return not roles.missing and bool(has["messages"] or has["text"] or (has["prompt"] and has["answer"]))


def columns_advice(names: Iterable[str], source: SourceSpec) -> str:
    """Lists the columns, and shows the line that would put them to use."""
    names = tuple(names)
    roles = column_roles(names, Columns())
    listed = ", ".join(repr(name[:60]) for name in names[:30]) or "none"
    if len(names) < 2 or source.format in ("text", "chat"):
        role = "messages" if source.format == "chat" else "text"
        line = f"{role}: {_as_yaml(names[0]) if names else 'NAME'}"
    else:
        likely = [*roles.suspects, *(name for name in names if not plain_name(name).endswith("id")), *names]
        answers = roles.candidates["answer"]
        prompt = next(name for name in (*roles.candidates["prompt"], *likely) if name not in answers[:1])
        answer = next(name for name in (*answers, *likely) if name != prompt)
        line = f"prompt: {_as_yaml(prompt)}, answer: {_as_yaml(answer)}"
    return f"The columns are {listed}. Name the ones to train in the source, such as `columns: {{{line}}}`."


def _as_yaml(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*( \w+)*", name) else "'" + name[:60].replace("'", "''") + "'"
