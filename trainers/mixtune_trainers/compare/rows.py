"""The rows that are scored, and the solved ones that a prompt may show."""

import hashlib
import heapq
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune.spec.evaluation import MOST_ROWS
from mixtune_data.examples.answers import AnswerShapes
from mixtune_data.examples.tally import RowCase, Tally
from mixtune_data.files.listing import list_eval_files, list_files
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape
from mixtune_data.rows.reading import parse_row
from mixtune_data.rows.record import Row, SkippedRowError
from mixtune_data.rows.shapes import read_row
from mixtune_data.rows.windows import Reading
from mixtune_data.survey.repeats import plain_text

Exchange = Conversation | Passage
_VERSION = 2


@dataclass(frozen=True)
class Item:
    """A row up to its last answer."""

    origin: str
    values: Row
    exchange: Exchange
    untemplated: Exchange
    """As a model without a chat template is trained on it."""

    def at_last_call(self) -> "Item":
        """What follows a call is the tool's reply and words about it."""
        if isinstance(self.exchange, Conversation):
            messages = self.exchange.messages
            if calls := [index for index, message in enumerate(messages) if message.is_answer and message.calls]:
                shorter = replace(self.exchange, messages=messages[: calls[-1] + 1])
                return replace(self, exchange=shorter, untemplated=shorter)
        return self

    @property
    def prompt(self) -> str:
        if isinstance(self.exchange, Passage):
            return self.exchange.text[: self.exchange.answer_start]
        *asked, _ = self.exchange.messages
        return asked[0].content if len(asked) == 1 else "\n\n".join(f"{one.role}: {one.content}" for one in asked)

    @property
    def reference(self) -> str:
        """Calls are written in one form, whatever each model's template makes of them."""
        if isinstance(self.exchange, Passage):
            return self.exchange.text[self.exchange.answer_start :].strip()
        answer = self.exchange.messages[-1]
        calls = ({"name": call.name, "arguments": call.arguments} for call in answer.calls)
        return "\n".join([answer.content, *(json.dumps(call, ensure_ascii=False) for call in calls)]).strip()


@dataclass
class Drawn:
    items: list[Item] = field(default_factory=list)
    """In a random order, so that any first few are a sample too."""
    available: int = 0
    shapes: AnswerShapes = field(default_factory=AnswerShapes)
    notes: list[str] = field(default_factory=list)


def draw(source: SourceSpec, count: int | None, seed: int, *, to_score: bool) -> Drawn:
    """A sample of `count` rows, or all. Memory grows with what is kept, and not with the files."""
    drawn, tally = Drawn(), Tally()
    any_split = to_score and "split" not in source.model_fields_set
    files = (list_eval_files if any_split else list_files)(source.path, source).files
    names = [file.name for file in files]
    source = source.model_copy(update={"ignore": [*source.ignore, *["split"] * to_score]})

    def ranked() -> Iterator[tuple[bytes, Item]]:
        for row in (row for window in Reading(files, source).windows() for row in window.rows):
            tally.rows_read += 1
            try:
                item = _item(f"{names[row.file]}:{row.line}", parse_row(row.content, source), source)
            except SkippedRowError as skipped:
                tally.skip(skipped.reason, RowCase(row.file, row.line, skipped.detail))
                continue
            drawn.available += 1
            drawn.shapes.count(item.exchange)
            if count is None and drawn.available > MOST_ROWS:
                raise UserError(f"The data has over {MOST_ROWS:,} rows. Score a sample, such as --rows 2000.", "rows")
            yield hashlib.sha256(f"{seed} {tally.rows_read}".encode()).digest(), item

    drawn.items = [item for _, item in heapq.nsmallest(count or MOST_ROWS, ranked(), key=lambda pair: pair[0])]
    tally.check_broken(source.max_broken, names)
    why = tally.commonest(tally.skipped, names)
    if not drawn.items:
        raise UserError(f"{', '.join(names[:5])} holds no question with its answer. {why}".strip())
    if tally.skipped:
        drawn.notes.append(f"{tally.skipped.total():,} of {tally.rows_read:,} rows were skipped. {why}")
    return drawn


def _item(origin: str, values: Row, source: SourceSpec) -> Item:
    forms = [_exchange(read_row(values, source, has_template=has, version=_VERSION).shapes) for has in (True, False)]
    item = Item(origin, values, *forms)
    try:
        (item.prompt + item.reference).encode()
    except UnicodeEncodeError:
        raise SkippedRowError("invalid_text", "The text holds half of a character.") from None
    return item


def _exchange(shapes: Sequence[Shape]) -> Exchange:
    """Of a pair, the chosen answer is the reference."""
    shape = next((one for one in shapes if not isinstance(one, Preference) or one.good), None)
    if shape is None:
        raise SkippedRowError("bad_answer", "Its answer is marked as bad, so it is no reference.")
    side = shape.sides[0] if isinstance(shape, Preference) else shape
    if isinstance(side, Conversation):
        last = max(index for index, message in enumerate(side.messages) if message.is_answer)
        return replace(side, messages=side.messages[: last + 1])
    if not (isinstance(side, Passage) and side.answer_start):
        advice = "Name its columns with --set data.columns.prompt=NAME --set data.columns.answer=NAME."
        raise SkippedRowError("no_answer", f"The row is plain text or tokens, with no answer to score. {advice}")
    return side


def pick_shots(pool: Sequence[Item], count: int, scored: Sequence[Item]) -> list[Item]:
    """Each different answer once before any comes again. None asks what a scored row asks."""
    asked = {plain_text(item.prompt) for item in scored}
    seen: Counter[str] = Counter()
    ranked: list[tuple[int, int, Item]] = []
    for item in pool:
        if (question := plain_text(item.prompt)) not in asked:
            asked.add(question)
            ranked.append((seen[item.reference], len(ranked), item))
            seen[item.reference] += 1
    if len(ranked) < count:
        raise UserError(f"Only {len(ranked):,} different rows can serve as shots. Ask for fewer.", "shots")
    return [item for _, _, item in sorted(sorted(ranked)[:count], key=lambda entry: entry[1])]
