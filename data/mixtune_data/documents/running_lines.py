"""Joins a PDF's pages, without their running headers, footers and page numbers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

_EDGE_LINES, _MOST_CHARS = 2, 150
_NEAR_PAGES = 2
"""Left and right pages may take turns."""
_PAGE_NUMBER = re.compile(r"page \d+( of \d+)?|[ivx]{1,6}")
_STATES_SOMETHING = re.compile(r"[.?!][*_ ]*$|^[^:]{1,20}:[*_ ]+\W?\d")

_Key = tuple[bool, str, int | None]
"""Whether it is at the top; the words; and if a number in them goes up with the pages, its distance from the page's."""


def joined(pages: Sequence[str]) -> str:
    lines = [page.strip().split("\n") for page in pages]
    edges = [[*_edges(own)] for own in lines]
    seen: dict[_Key, set[int]] = defaultdict(set)
    for page, own in enumerate(edges):
        for at, is_top in own:
            for key in _keys(lines[page][at], is_top, page):
                seen[key].add(page)
    parts: list[str] = []
    for page, own in enumerate(edges):
        running = {at for at, is_top in own if _is_running(lines[page][at], is_top, page, len(pages), seen)}
        if text := "\n".join(line for at, line in enumerate(lines[page]) if at not in running).strip():
            goes_on = parts and text[0].islower() and (parts[-1][-1].islower() or parts[-1][-1] == ",")
            parts += [" " if goes_on else "\n\n", text]
    return "".join(parts[1:])


def _edges(lines: list[str]) -> Iterator[tuple[int, bool]]:
    filled = [at for at, line in enumerate(lines) if line.strip()]
    for is_top, places in ((True, filled[:_EDGE_LINES]), (False, filled[::-1][:_EDGE_LINES])):
        for at in places:
            if len(lines[at]) > 2 * _MOST_CHARS or lines[at].startswith(("|", "```")):
                break
            yield at, is_top


def _words(line: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", line.casefold()))


def _keys(line: str, is_top: bool, page: int) -> Iterator[_Key]:
    if not 0 < len(words := _words(line)) <= _MOST_CHARS:
        return
    yield is_top, words, None
    if not (line.startswith("#") and 1 < len(words.split()) < 4):  # A heading such as Step 3 also counts up.
        for number in re.finditer(r"\b[0-9]{1,5}\b", words):
            yield is_top, f"{words[: number.start()]}#{words[number.end() :]}", int(number[0]) - page


def _is_running(line: str, is_top: bool, page: int, pages: int, seen: dict[_Key, set[int]]) -> bool:
    """A heading stays where it first stands, since it may be the title that the next pages repeat.

    Pages of one pattern share lines by chance, so a sentence or a named value must stand on most of them.
    """
    near = set(range(page - _NEAR_PAGES, page if is_top and line.startswith("#") else page + _NEAR_PAGES + 1)) - {page}
    least = max(4, pages // 2 + 1) if _STATES_SOMETHING.search(line) else min(3, pages)
    repeats = any(len(seen[key]) >= least and near & seen[key] for key in _keys(line, is_top, page))
    return repeats or bool(_PAGE_NUMBER.fullmatch(_words(line)))
