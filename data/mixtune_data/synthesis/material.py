"""Reads a source as what a model is to write from. `where`, `limit` and `redact` act here, before anything is sent."""

import functools
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.admission import chosen_values, screened
from mixtune_data.examples.tally import RowCase, Tally
from mixtune_data.files.file import DataFile
from mixtune_data.order import seeded
from mixtune_data.rows.columns import column_roles
from mixtune_data.rows.content import Conversation, Passage, is_plain
from mixtune_data.rows.json_values import as_text
from mixtune_data.rows.record import Row, SkippedRowError
from mixtune_data.rows.shapes import RowContent, read_row
from mixtune_data.rows.windows import RawRow, Reading
from mixtune_data.sensitive.screen import Screen
from mixtune_data.survey.choice import require_choices
from mixtune_data.survey.objective import require_clear_meaning
from mixtune_data.synthesis.passages import passages

MOST_ITEMS = 200_000
_VERSION = 2
_OPEN = "\0to be written"
_LACKS_ANSWER = ("no_answer", "empty_answer", "unknown_columns", "missing_column")


@dataclass(frozen=True)
class Excerpt:
    """A passage to ask about."""

    file: str
    line: int
    number: int
    headings: str
    text: str
    group: str | None = None


@dataclass(frozen=True)
class BarePrompt:
    file: str
    line: int
    messages: tuple[tuple[str, str], ...]
    """Each role with its text."""
    row: str
    """As JSON."""
    answer_column: str


@dataclass(frozen=True)
class Answered:
    """A row that needs nothing written, as JSON."""

    row: str


Item = Excerpt | BarePrompt | Answered


@dataclass
class Material:
    file_names: list[str]
    items: list[Item] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)


def read_material(files: Sequence[DataFile], source: SourceSpec, index: int, seed: int) -> Material:
    material = Material([file.name for file in files])
    tally, count = material.tally, 0

    def ranked() -> Iterator[tuple[int, int, Item]]:
        nonlocal count
        for count, item in enumerate(_distinct(_items(files, source, tally), tally), 1):
            if count > MOST_ITEMS and (source.limit or count) > MOST_ITEMS:
                raise UserError(f"synthesize takes {MOST_ITEMS:,} passages or prompts at most. Set `limit` lower.")
            yield seeded(seed, "limit", count), count, item

    drawn = heapq.nsmallest(source.limit or MOST_ITEMS, ranked())
    material.items = [item for *_, item in sorted(drawn, key=lambda entry: entry[1])]
    if count > len(drawn):
        tally.skipped["limit"] = count - len(drawn)
    require_choices(source, index, tally, files)
    require_clear_meaning(source, tally, material.file_names)
    tally.check_broken(source.max_broken, material.file_names)
    if all(isinstance(item, Answered) for item in material.items):
        why = "Every row has its answer." if material.items else tally.commonest(tally.skipped, material.file_names)
        raise UserError(f"synthesize finds no text to ask about, and no prompt to answer. {why}".strip())
    return material


def _distinct(items: Iterator[Item], tally: Tally) -> Iterator[Item]:
    """Nothing is paid for twice."""
    seen: set[int] = set()
    for item in items:
        if not isinstance(item, Answered):
            key = hash((item.headings, item.text) if isinstance(item, Excerpt) else item.messages)
            if key in seen:
                tally.skipped["dedupe"] += 1
                continue
            seen.add(key)
        yield item


def _items(files: Sequence[DataFile], source: SourceSpec, tally: Tally) -> Iterator[Item]:
    for row in _rows(files, source):
        tally.rows_read += 1
        try:
            yield from _of_row(row, files[row.file].name, source, tally)
        except SkippedRowError as skipped:
            tally.skip(skipped.reason, RowCase(row.file, row.line, skipped.detail))


def _rows(files: Sequence[DataFile], source: SourceSpec) -> Iterator[RawRow]:
    for row in (row for window in Reading(files, source).windows() for row in window.rows):
        if source.format == "prompt" and files[row.file].kind == "document" and isinstance(row.content, dict):
            lines = enumerate(next(iter(row.content.values())).split("\n"), row.line)
            yield from (RawRow(row.file, number, {"prompt": line.strip()}) for number, line in lines if line.strip())
        else:
            yield row


def _of_row(row: RawRow, file: str, source: SourceSpec, tally: Tally) -> Iterator[Item]:
    assert source.synthesize is not None
    values = chosen_values(row, source, tally)
    answers = column_roles(tuple(values), source.columns).candidates["answer"]
    column = next(iter(answers), source.columns.answer or "answer")
    content = screened(_content(values, column, source), row, source, tally)
    shape = content.shapes[0]
    if isinstance(shape, Passage) and is_plain(shape):
        for number, (headings, text) in enumerate(passages(shape.text, source.synthesize.passage_chars), 1):
            yield Excerpt(file, row.line, number, headings, text, content.group)
        return
    used = {name: value for name, value in values.items() if name not in content.unused}
    written = as_text(Screen(source.redact).value(used))
    if not (isinstance(shape, Conversation) and shape.messages[-1].content == _OPEN):
        yield Answered(written)
    elif shape.tools or any(message.calls for message in shape.messages):
        raise SkippedRowError("has_tools", "synthesize answers no prompt that has tools.")
    else:
        yield BarePrompt(file, row.line, tuple((m.role, m.content) for m in shape.messages[:-1]), written, column)


def _content(values: Row, answer_column: str, source: SourceSpec) -> RowContent:
    """A row that lacks only its answer is read with a stand-in."""
    read = functools.partial(read_row, source=source, has_template=True, version=_VERSION)
    try:
        content = read(values)
    except SkippedRowError as skipped:
        if skipped.reason not in _LACKS_ANSWER:
            raise
        try:
            return read(values | {answer_column: _OPEN})
        except SkippedRowError as other:
            raise (skipped if other.reason == "unknown_columns" else other) from None
    is_open = isinstance(shape := content.shapes[0], Conversation) and shape.messages[-1].role == "user"
    return read(values | {answer_column: _OPEN}) if is_open else content
