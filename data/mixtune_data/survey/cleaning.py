"""What a source holds that should perhaps not be learned, in words."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mixtune.spec import SourceSpec
from mixtune_data.examples.tally import RowCase, Tally, place
from mixtune_data.plan import Problem
from mixtune_data.sensitive.patterns import NOUNS
from mixtune_data.sensitive.screen import GRAVE
from mixtune_data.survey.duplicates import Duplicates
from mixtune_data.survey.scan import Scan

_PLACES_SHOWN = 5


def personal_details(source: SourceSpec, tally: Tally, file_names: list[str]) -> Iterator[Problem]:
    for kind, rows in tally.sensitive.items():
        if kind not in GRAVE and getattr(source.redact, kind, None) is None:
            places = [place(file_names[case.file], case.line) for case in tally.cases[kind][:_PLACES_SHOWN]]
            message = (
                f"{_rows(rows, 'holds', 'hold')} {NOUNS[kind]}, which the model may repeat: {_listed(places, rows)}. "
                f"Set `redact: {{{kind}: mask}}`, or `drop`, or `keep`."
            )
            yield Problem(source=source.name, message=message)


def repeated_rows(source: SourceSpec, scan: Scan, found: Duplicates) -> Iterator[Problem]:
    """A few near duplicates do no harm, and are only counted."""
    entries = scan.everything().entries
    cases = entries[["file", "line"]][entries["piece"] == 0]

    def pairs(earlier: NDArray[np.int32]) -> tuple[int, str]:
        later = np.flatnonzero(earlier >= 0)
        both = ([RowCase(*cases[row].tolist()) for row in (earlier[one], one)] for one in later[:_PLACES_SHOWN])
        shown = [" and ".join(place(scan.file_names[case.file], case.line) for case in pair) for pair in both]
        return len(later), _listed(shown, len(later), "; ")

    rows, places = pairs(found.near)
    if rows > 0.1 * len(cases):
        message = (
            f"{_rows(rows, 'is', 'are')} nearly the same as an earlier row: {places}. `dedupe: near` keeps the first."
        )
        yield Problem(source=source.name, message=message)
    rows, places = pairs(found.prompt)
    if rows:
        message = (
            f"{_rows(rows, 'gives', 'give')} another answer to an earlier row's prompt: {places}. The model learns "
            "both. If only one is right, mend them; `dedupe: prompt` keeps the first."
        )
        yield Problem(source=source.name, message=message)


def _rows(count: int, one: str, many: str) -> str:
    return f"1 row {one}" if count == 1 else f"{count:,} rows {many}"


def _listed(places: list[str], count: int, separator: str = ", ") -> str:
    return separator.join(places) + f"{separator}and {count - len(places):,} more" * (count > len(places))
