"""`dedupe` and `limit`, which judge a row by the others. A first reading decides, and a second leaves the rows out."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.codec import Codec
from mixtune_data.examples.tally import Tally, place
from mixtune_data.files.file import DataFile
from mixtune_data.order import permutation
from mixtune_data.plan import blaming
from mixtune_data.rows.headings import column_names
from mixtune_data.rows.record import SECRET, SkippedRowError
from mixtune_data.rows.where import named_columns
from mixtune_data.rows.windows import Reading, Window
from mixtune_data.sensitive.screen import GRAVE
from mixtune_data.survey.duplicates import exact_duplicates, find_duplicates
from mixtune_data.survey.scan import Scan

_DUPLICATE, _NOT_DRAWN = 1, 2
_REASONS = {
    _DUPLICATE: SkippedRowError("dedupe", "The row repeats an earlier one."),
    _NOT_DRAWN: SkippedRowError("limit", "The row is not in the sample."),
}


@dataclass(frozen=True)
class ChosenReading(Reading):
    fates: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))
    """For each row that the first reading saw, 0 or why it is left out. No later row is read."""

    def windows(self) -> Generator[Window, None, None]:
        done = 0
        with closing(super().windows()) as windows:
            for window in windows:
                fates = self.fates[done : (done := done + len(window.rows))].tolist()
                rows = [
                    row._replace(content=_REASONS[fate]) if fate else row
                    for row, fate in zip(window.rows, fates, strict=False)
                ]
                yield Window(window.start, rows, is_last=done >= len(self.fates))
                if done >= len(self.fates):
                    return


def fates_of(scan: Scan, source: SourceSpec, codec: Codec, seed: int, *, compares_answers: bool) -> NDArray[np.uint8]:
    places, fates = scan.places(), np.zeros(scan.tally.rows_read, np.uint8)
    if source.dedupe == "exact":
        fates[places[exact_duplicates(scan.everything()) >= 0]] = _DUPLICATE
    elif source.dedupe:
        if source.dedupe == "prompt" and compares_answers:
            raise UserError("`dedupe: prompt` would drop the answers that are compared. Set `dedupe: near`.")
        found = find_duplicates(scan.everything(), codec)
        for earlier in found if source.dedupe == "prompt" else (found.exact, found.near):
            fates[places[earlier >= 0]] = _DUPLICATE
    if source.limit is not None:
        left = places[fates[places] == 0]
        fates[left[permutation(len(left), seed, "limit")[source.limit :]]] = _NOT_DRAWN
    return fates


def require_choices(source: SourceSpec, index: int, tally: Tally, files: Sequence[DataFile]) -> None:
    """That `where` can do its work, and that `redact` says what happens to every key and card number."""
    with blaming(source.name, index, "where"):
        _require_tested_columns(source, tally, files)
    with blaming(source.name, index, "redact"):
        _require_no_secrets(source, tally, [file.name for file in files])


def _require_tested_columns(source: SourceSpec, tally: Tally, files: Sequence[DataFile]) -> None:
    """A misspelt name would else keep all rows, or none, without a word."""
    named = named_columns(source.where) if source.where else []
    if (missing := [name for name in named if name not in tally.tested_columns]) and (
        columns := column_names(files, source)
    ):
        raise UserError(
            f"where names {missing[0]!r}, and no row has such a column. The columns are "
            f"{', '.join(map(repr, columns[:30]))}. If you meant text, put it in quotes."
        )


def _require_no_secrets(source: SourceSpec, tally: Tally, file_names: list[str]) -> None:
    if not (rows := tally.skipped[SECRET]):
        return
    kinds = [kind for kind in GRAVE if tally.sensitive[kind] and getattr(source.redact, kind, None) is None]
    first, *others = tally.cases[SECRET][:6]
    places = ", ".join(place(file_names[case.file], case.line) for case in others)
    more = f" {rows - 1:,} more hold{'s' * (rows == 2)} one: {places}{', ...' * (rows > 6)}." * (rows > 1)
    choices = ", ".join(f"{kind}: mask" for kind in kinds)
    raise UserError(
        f"{place(file_names[first.file], first.line)}: {first.detail}{more} A model repeats what it is trained on. Set "
        f"`redact: {{{choices}}}` in the source, or `drop` to leave such rows out, or `keep` if they are no secrets."
    )
