"""What happened to the rows on their way to examples. Its size does not grow with their number."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from mixtune.errors import UserError
from mixtune_data.rows.record import FILTERED

CASES_KEPT = 20


class Case(NamedTuple):
    file: int
    line: int
    detail: str = ""


@dataclass
class Tally:
    rows_read: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    """Kept rows."""
    skipped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    """Kept rows that deserve a remark, by its key."""
    cases: dict[str, list[Case]] = field(default_factory=dict)
    """The first few rows of each reason and note."""
    lengths: Counter[int] = field(default_factory=Counter)
    """Rows by their tokens before any cut, rounded up to a power of two."""
    tokens_cut: int = 0

    @property
    def rows_kept(self) -> int:
        return self.formats.total()

    def skip(self, reason: str, case: Case) -> None:
        self.skipped[reason] += 1
        self._remember(reason, [case])

    def note(self, key: str, case: Case) -> None:
        self.notes[key] += 1
        self._remember(key, [case])

    def add(self, later: "Tally") -> None:
        self.rows_read += later.rows_read
        self.tokens_cut += later.tokens_cut
        self.formats += later.formats
        self.skipped += later.skipped
        self.notes += later.notes
        self.lengths += later.lengths
        for key, cases in later.cases.items():
            self._remember(key, cases)

    def _remember(self, key: str, cases: list[Case]) -> None:
        kept = self.cases.setdefault(key, [])
        kept += cases[: CASES_KEPT - len(kept)]

    def check_broken(self, max_broken: float, file_names: list[str]) -> None:
        broken = Counter({reason: rows for reason, rows in self.skipped.items() if reason not in FILTERED})
        if broken.total() > max_broken * self.rows_read + 1e-9:
            share = f"{broken.total():,} of {self.rows_read:,} rows are broken, more than max_broken ({max_broken:g})."
            raise UserError(f"{share} {self.commonest(broken, file_names)}".strip())

    def commonest(self, reasons: Counter[str], file_names: list[str]) -> str:
        """The first row of the commonest reason, and what is wrong with it."""
        cases = [self.cases[reason][0] for reason, _ in reasons.most_common() if self.cases.get(reason)]
        return f"{file_names[cases[0].file]} line {cases[0].line}: {cases[0].detail}" if cases else ""
