"""A job's `reason` is one short line, whatever a driver or a log gave us."""

import re

from mixtune.terminal import printable

_MAX_LENGTH = 1000
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def one_line(text: str) -> str:
    line = printable(" ".join(_COLOURS.sub("", text).split()))
    return line if len(line) <= _MAX_LENGTH else line[: _MAX_LENGTH - 3] + "..."


def cause_in(output: str) -> str:
    """What a `mixtune` command that failed said about it: its own message, or else its last line."""
    if messages := re.findall(r"^Error: (.+)", output, re.MULTILINE):
        return one_line(messages[-1])
    return one_line(output.strip().rpartition("\n")[2])
