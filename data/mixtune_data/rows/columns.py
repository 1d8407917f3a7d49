"""Which column plays which role, whatever its case and spacing."""

import functools
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

from mixtune.errors import UserError
from mixtune.spec import Columns, SourceSpec


def _of_answers(*qualities: str) -> tuple[str, ...]:
    nouns = ("response", "answer", "output", "completion", "reply", "messages", "text")
    return tuple(name for word in qualities for noun in nouns for name in (f"{word}_{noun}", f"{noun}_{word}"))


_VERSION_1_ROLES: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "chat"),
    "system": ("system", "system_prompt", "system_message"),
    "prompt": ("instruction", "question", "prompt", "query", "problem", "user", "input"),
    "input": ("input", "context"),
    "answer": ("output", "response", "answer", "completion", "solution", "assistant", "reply"),
    "text": ("text", "content", "document"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
_MORE_NAMES = {
    "messages": ("contents",),
    "system": ("system_instruction", "instructions"),
    "prompt": ("inputs", "human", "input_text", "user_message", "user_input"),
    "input": ("passage",),
    "answer": ("best_answer", "correct_answer", "answers", "answer_key", "outputs", "targets", "output_text"),
    "choices": ("choices", "options"),
    "reasoning": ("reasoning_content", "reasoning", "thinking", "thought", "cot", "complex_cot"),
    "chosen": ("chosen", "preferred", "better", *_of_answers("chosen", "preferred", "good", "better", "accepted")),
    "rejected": (
        *("rejected", "non_preferred", "dispreferred", "worse"),
        *_of_answers("rejected", "non_preferred", "dispreferred", "bad", "worse"),
    ),
    "label": (),
    "template_args": ("chat_template_kwargs", "chat_template_args", "template_kwargs", "template_args"),
    "ids": ("input_ids", "token_ids"),
    # A text with its class is a question with its answer.
    "classified": ("text", "content", "document", "sentence", "utterance", "review", "message", "comment", "tweet"),
    "class": (
        *("label_text", "label_name", "class_name", "intent_name", "intent", "sentiment", "emotion"),
        *("class", "class_label", "classification", "target", "target_text", "label", "labels"),
    ),
    "topic": ("category", "category_name", "topic", "tag", "summary", "translation"),
}
ROLES = {role: _VERSION_1_ROLES.get(role, ()) + _MORE_NAMES.get(role, ()) for role in _VERSION_1_ROLES | _MORE_NAMES}
"""For each role, the names that mean it, best first."""

_CONVERSATION_WORDS = {
    *(name for role, names in ROLES.items() if role != "classified" for name in names),
    *("rationale", "explanation"),
} - {"category", "category_name", "topic", "tag"}
_YAML_WORDS = ("true", "false", "yes", "no", "on", "off", "null")
_METADATA = re.compile(
    r"(.*_)?(ids?|idx|index|uu?id|key|hash|url|uri|link|meta|metadata|source|timestamp|time|date|at|year|title|author"
    r"|name|path|file|filename|lang|language|licen[cs]e|dump|domain|dataset|subset|split|version|count|length)(_\d+)?"
    r"|unnamed_\d+"
)


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Best Answer: ` and `bestAnswer` as `best_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold())) or column


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """The column of that very name, or else one that differs in case and spacing only."""
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def path_steps(path: str) -> list[str]:
    """Of `turns.0.text` and of `turns[0].text`."""
    return re.findall(r"[^.\[\]]+", path) or [path]


def _find_or_path(wanted: str, names: tuple[str, ...]) -> str | None:
    """A path stands for itself, if the column where it starts is there."""
    return find_column(wanted, names) or (wanted if find_column(path_steps(wanted)[0], names) else None)


def is_metadata(column: str) -> bool:
    return bool(_METADATA.fullmatch(plain_name(column)))


@dataclass(frozen=True)
class ColumnRoles:
    candidates: dict[str, tuple[str, ...]]
    """For each role the columns that could play it. A row uses the first that it fills."""
    missing: tuple[str, ...]
    """The names in the source's `columns` that the row lacks."""
    paths: tuple[str, ...]
    """Those that lead into a column."""


@functools.lru_cache(maxsize=1024)
def column_roles(names: tuple[str, ...], given: Columns, version: int = 2) -> ColumnRoles:
    asked = {role: column for role, column in given.model_dump().items() if column is not None}
    found = {role: _find_or_path(column, names) for role, column in asked.items()}
    free = {plain_name(name): name for name in reversed(names) if name not in found.values()}
    free |= {name: name for name in names if name not in found.values()}
    known = _VERSION_1_ROLES if version == 1 else ROLES
    candidates = {
        role: tuple(filter(None, [found[role]] if role in asked else map(free.get, known.get(role, ()))))
        for role in ROLES
    }
    missing = tuple(asked[role] for role, column in found.items() if column is None)
    return ColumnRoles(candidates, missing, tuple(path for path in found.values() if path and path not in names))


def looks_conversational(column: str) -> bool:
    """Whether leaving it out may lose a part of the question or the answer."""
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
        return all(_find_or_path(column, cells) for _, column in template_parts(source.template) if column)
    roles = column_roles(cells, source.columns)
    has = roles.candidates
    return not roles.missing and bool(
        has["messages"]
        or has["text"]
        or has["ids"]
        or (has["prompt"] and source.synthesize)
        or (has["prompt"] and (has["answer"] or has["class"]))
        or (has["classified"] and (has["answer"] or has["class"] or has["topic"]))
        or (has["chosen"] and has["rejected"])
    )


def columns_advice(names: Iterable[str], source: SourceSpec) -> str:
    """Lists the columns, and shows the setting that would put them to use."""
    names = tuple(names)
    listed = f"The columns are {', '.join(repr(name[:60]) for name in names[:30]) or 'none'}."
    content = [name for name in names if not is_metadata(name)] or list(names)
    prompt, answer = _likely(content, "prompt"), _likely(content, "answer")
    if source.format in ("text", "chat") or not (prompt or answer or content[1:]):
        role = "messages" if source.format == "chat" else "text"
        setting = columns_setting(**{role: next(iter(content), "NAME")})
        return f"{listed} Name the one to train in the source, such as {setting}."
    lacking = "question" if answer and not prompt else "answer" if prompt and not answer else None
    answer = answer or _likely([name for name in content if name != prompt and plain_name(name) != "label"], "class")
    prompt = prompt or next((name for name in content if name != answer), None)
    answer = answer or next((name for name in content if name != prompt), None)
    if prompt is None or answer is None:
        return f"{listed} Add the {lacking}, in a column named {lacking!r}."
    setting = columns_setting(prompt=prompt, answer=answer)
    if lacking:
        return f"{listed} Add the {lacking}; or, if another column holds it, name that in the source: {setting}."
    return f"{listed} Name the ones to train in the source, such as {setting}."


def _likely(names: list[str], role: str) -> str | None:
    """The column that has one of the role's names, or else ends in one."""
    whole = {plain_name(name): name for name in reversed(names)}
    by_last_word = {plain.rpartition("_")[2]: name for plain, name in whole.items()}
    return next((found[word] for found in (whole, by_last_word) for word in ROLES[role] if word in found), None)


def columns_setting(**columns: str) -> str:
    return "`columns: {" + ", ".join(f"{role}: {as_yaml(name)}" for role, name in columns.items()) + "}`"


def as_yaml(name: str) -> str:
    is_plain = re.fullmatch(r"[^\W\d][\w.]*( \w+)*", name) and name.lower() not in _YAML_WORDS
    return name if is_plain else "'" + name[:60].replace("'", "''") + "'"
