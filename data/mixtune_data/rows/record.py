"""What a reader yields: one row as the file holds it, and the place to go on from."""

from typing import Any, NamedTuple

MAX_ROW_BYTES = 32 << 20
MAX_NESTING = 100

Row = dict[str, Any]


class SkippedRowError(Exception):
    """A row that cannot be trained. `reason` is counted; `detail` tells the user what is wrong and how to mend it."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


CHOSEN_AWAY = ("where", "dedupe", "limit", "redact")
"""The settings that leave rows out on purpose. Such rows are counted, and need no warning."""
SECRET = "secret"
"""A key or a card number about which the spec says nothing. One such row stops a job before its start."""
FILTERED = frozenset(
    {"too_short", "too_long", "no_answer_marker", "no_targets", "empty_text", "marked", "bad_answer", "unrated", "tie"}
    | {*CHOSEN_AWAY, SECRET}
)
"""Reasons that follow from the user's settings and marks, or lose nothing. All others count against `max_broken`."""
UNCLEAR_FLAG = "unclear_flag"
"""One such row stops a job before its start, since the flag's meaning is unknown in the other rows too."""


class Mark(NamedTuple):
    """How much of a file lies behind us. Readers seek to `offset` where the format allows, and else pass `rows`."""

    offset: int = 0
    lines: int = 0
    rows: int = 0


class Record(NamedTuple):
    line: int
    content: bytes | Row | SkippedRowError
    """JSON stays bytes, so that it is parsed by the parallel tasks and not by the one reader."""
    size: int
    """About how many bytes of text the row holds."""
    end: Mark


def too_large() -> SkippedRowError:
    return SkippedRowError("too_large", f"The row is larger than {MAX_ROW_BYTES >> 20} MiB. Split it into several.")


def wrong_encoding(encoding: str) -> SkippedRowError:
    return SkippedRowError(
        "invalid_encoding",
        f"The text is not {encoding.removesuffix('-sig')}. Save the file as UTF-8, or set the source's encoding to the "
        "file's, such as `encoding: cp1252` or `encoding: utf-16`.",
    )


def is_wide_text(text: str) -> bool:
    """UTF-16 or UTF-32 that was read as something else is full of NULs. A stray one is just a character."""
    return 4 * text.count("\0") > len(text)


def decoded(content: bytes, encoding: str) -> str:
    """The text of bytes from `open_utf8`."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise wrong_encoding(encoding) from None
    if is_wide_text(text):
        raise wrong_encoding(encoding)
    return text.removeprefix("\ufeff")
