"""Cuts a Markdown text into passages: at its headings, then between paragraphs, lines, sentences and words."""

import re
from collections.abc import Iterator

_HEADING = re.compile(r"(#{1,6}) +(\S.{0,200})")
_TABLE_HEAD = re.compile(r"\|.*\n\|[-:| ]+\n")
_GAPS = (r"(?<=\n\n)", r"(?<=\n)", r"(?<=[.!?] )|(?<=[。！？])", r"(?<= )", r"(?<=.)")
_LEAST_LETTERS = 8


def passages(text: str, most_chars: int) -> Iterator[tuple[str, str]]:
    """Each with the headings above it, since a passage alone seldom says what it is about."""
    for headings, body in _sections(text):
        head = ""
        for part in _parts(body, most_chars):
            whole = head + part if part.startswith("|") else part
            if re.search(r"\w", part) and len(re.findall(r"\w", headings + part)) >= _LEAST_LETTERS:
                yield headings, whole.strip()
            table = _TABLE_HEAD.match(whole.rpartition("\n\n")[2])
            head = table[0] if table else ""


def _sections(text: str) -> Iterator[tuple[str, str]]:
    above: dict[int, str] = {}
    lines: list[str] = []
    in_code = False
    for line in text.splitlines():
        in_code ^= line.startswith("```")
        if in_code or not (heading := _HEADING.fullmatch(line)):
            lines.append(line)
            continue
        yield " > ".join(above.values()), "\n".join(lines).strip()
        level, lines = len(heading[1]), []
        above = {outer: title for outer, title in above.items() if outer < level} | {level: heading[2].strip("*# ")}
    yield " > ".join(above.values()), "\n".join(lines).strip()


def _parts(text: str, most_chars: int, depth: int = 0) -> Iterator[str]:
    part = ""
    for piece in re.split(_GAPS[depth], text):
        if part and len(part) + len(piece) > most_chars and len(piece) <= most_chars:
            yield part
            part = ""
        if len(piece) > most_chars:
            *whole, part = _parts(part + piece, most_chars, depth + 1)
            yield from whole
        else:
            part += piece
    yield part
