"""What goes into an extractor, and what comes out."""

from typing import NamedTuple

MAX_BYTES = 256 << 20
MAX_PAGES = 5000


class Original(NamedTuple):
    content: bytes
    suffix: str
    encoding: str


class Document(NamedTuple):
    text: str = ""
    pages: int = 0
    """Of a PDF."""
    unread_pages: tuple[int, ...] = ()
    """Those without text that can be read, counted from 1."""
    fault: tuple[str, str] | None = None
    """Why there is no text: the reason under which it is counted, and the words for the user."""


def refused(reason: str, detail: str) -> Document:
    return Document(fault=(reason, detail))


LOCKED = refused("locked", "The file is locked with a password. Save a copy without one.")
NO_TEXT = refused("no_text", "The file holds no text. If it holds pictures of text, run OCR on it first.")
