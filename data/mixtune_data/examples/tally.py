"""What happened to the rows on their way to examples. Its size does not grow with their number."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixtune.errors import UserError
from mixtune_data.examples.answers import AnswerShapes
from mixtune_data.files.file import has_lines
from mixtune_data.rows.content import Conversation, Preference
from mixtune_data.rows.record import FILTERED
from mixtune_data.rows.shapes import RowContent

CASES_KEPT = 300
MOST_NAMES = 200


class RowCase(NamedTuple):
    file: int
    line: int
    detail: str = ""


def place(file: str, line: int) -> str:
    """A row that was reached by a seek has no line."""
    return f"{file} line {line}" if line and has_lines(file) else file


@dataclass
class AnswerLengths:
    """Of a preference source, in trained tokens."""

    good: Counter[int] = field(default_factory=Counter)
    bad: Counter[int] = field(default_factory=Counter)
    pairs: int = 0
    chosen_longer: float = 0
    """Equal lengths count as a half."""

    def count(self, lengths: Sequence[int], *, good: bool) -> None:
        (self.good if good else self.bad)[lengths[0]] += 1
        if len(lengths) == 2:
            self.bad[lengths[1]] += 1
            self.pairs += 1
            self.chosen_longer += (lengths[0] > lengths[1]) + (lengths[0] == lengths[1]) / 2

    def add(self, later: "AnswerLengths") -> None:
        self.good.update(later.good)
        self.bad.update(later.bad)
        self.pairs += later.pairs
        self.chosen_longer += later.chosen_longer

    @property
    def longer_wins(self) -> float:
        """How often a good answer is longer than a bad one: the one of its pair, or else any."""
        if self.pairs:
            return self.chosen_longer / self.pairs
        wins, shorter = 0.0, 0
        for length in sorted(self.good.keys() | self.bad.keys()):
            wins += self.good[length] * (shorter + self.bad[length] / 2)
            shorter += self.bad[length]
        return wins / (self.good.total() * shorter) if self.good and self.bad else 0.5


@dataclass
class Tally:
    rows_read: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    """Kept rows."""
    objectives: Counter[str] = field(default_factory=Counter)
    """Kept rows."""
    skipped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    """Kept rows that deserve a remark, by its key."""
    cases: dict[str, list[RowCase]] = field(default_factory=dict)
    """The first rows of each reason, and the first of each note."""
    unused: Counter[str] = field(default_factory=Counter)
    """Kept rows, by the keys of which nothing is trained."""
    first_unused: dict[str, RowCase] = field(default_factory=dict)
    maybe_classes: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    systems: set[str] = field(default_factory=set)
    """Up to two of the system prompts that conversations open with. Empty for one that has none."""
    lengths: Counter[int] = field(default_factory=Counter)
    """Rows by their tokens before any cut, rounded up to a power of two."""
    longest_exchange: int = 0
    """The most tokens, before any cut, of a row that is not plain text."""
    answers: AnswerLengths = field(default_factory=AnswerLengths)
    answer_shapes: AnswerShapes = field(default_factory=AnswerShapes)
    tokens_cut: int = 0
    sensitive: Counter[str] = field(default_factory=Counter)
    """Rows by the kinds of keys and personal details that they hold. `cases` has the first of each."""
    tested_columns: set[str] = field(default_factory=set)
    """Those that `where` names, and some row has."""

    @property
    def rows_kept(self) -> int:
        return self.formats.total()

    @property
    def has_chat(self) -> bool:
        return bool(self.systems)

    def skip(self, reason: str, case: RowCase) -> None:
        self.skipped[reason] += 1
        self._remember(reason, [case])

    def found(self, kind: str, case: RowCase) -> None:
        self.sensitive[kind] += 1
        self._remember(kind, [case])

    def measure(self, tokens: int, *, is_plain: bool) -> None:
        self.lengths[1 << (tokens - 1).bit_length()] += 1
        self.longest_exchange = max(self.longest_exchange, 0 if is_plain else tokens)

    def keep(self, content: RowContent, notes: Iterable[str], case: RowCase) -> None:
        shape = content.shapes[0]
        self.formats[shape.format] += 1
        self.answer_shapes.count(shape)
        self.objectives[shape.objective if isinstance(shape, Preference) else "sft"] += 1
        for note in notes:
            self.notes[note] += 1
            self.cases.setdefault(note, [case])
        for name in content.unused:
            if _add_bounded(self.unused, name, 1):
                self.first_unused.setdefault(name, case)
        if content.maybe_class:
            _add_bounded(self.maybe_classes, content.maybe_class, 1)
        side = shape.sides[0] if isinstance(shape, Preference) else shape
        if isinstance(side, Conversation) and len(self.systems) < 2:
            self.systems.add(side.messages[0].content if side.messages[0].role == "system" else "")

    def add(self, later: "Tally") -> None:
        self.rows_read += later.rows_read
        self.tokens_cut += later.tokens_cut
        self.formats += later.formats
        self.objectives += later.objectives
        self.skipped += later.skipped
        self.notes += later.notes
        self.sensitive += later.sensitive
        self.tested_columns |= later.tested_columns
        self.lengths += later.lengths
        self.longest_exchange = max(self.longest_exchange, later.longest_exchange)
        self.answers.add(later.answers)
        self.answer_shapes.add(later.answer_shapes)
        self.systems = set(itertools.islice(self.systems | later.systems, 2))
        for key, cases in later.cases.items():
            self._remember(key, cases)
        for name, rows in later.unused.items():
            if _add_bounded(self.unused, name, rows):
                self.first_unused.setdefault(name, later.first_unused[name])
        for key_and_value, rows in later.maybe_classes.items():
            _add_bounded(self.maybe_classes, key_and_value, rows)

    def _remember(self, key: str, cases: list[RowCase]) -> None:
        kept = self.cases.setdefault(key, [])
        kept += cases[: CASES_KEPT - len(kept)]

    def check_broken(self, max_broken: float, file_names: list[str]) -> None:
        broken = Counter({reason: rows for reason, rows in self.skipped.items() if reason not in FILTERED})
        rows = self.rows_read - self.skipped["where"]
        if broken.total() > max_broken * rows + 1e-9:
            share = f"{broken.total():,} of {rows:,} rows are broken, more than max_broken ({max_broken:g})."
            raise UserError(f"{share} {self.commonest(broken, file_names)}".strip())

    def commonest(self, reasons: Counter[str], file_names: list[str]) -> str:
        """The first row of the commonest reason, and what is wrong with it."""
        cases = [self.cases[reason][0] for reason, _ in reasons.most_common() if self.cases.get(reason)]
        return f"{place(file_names[cases[0].file], cases[0].line)}: {cases[0].detail}" if cases else ""


def _add_bounded(counts: Counter[Any], key: object, rows: int) -> bool:
    has_room = key in counts or len(counts) < MOST_NAMES
    if has_room:
        counts[key] += rows
    return has_room
