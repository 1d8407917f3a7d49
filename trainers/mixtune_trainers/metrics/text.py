"""Finds what an answer says, behind its reasoning and inside its wrapping."""

import re
import unicodedata

_REASONING_START = re.compile(
    r"<(?:think|thinking|reasoning|seed:think)>|\[THINK\]|<\|START_THINKING\|>|<\|channel\|>analysis|<\|channel>thought"
)
_REASONING_END = re.compile(
    r"</(?:think|thinking|reasoning|seed:think)>|\[/THINK\]|<\|END_THINKING\|>|<\|channel\|>final<\|message\|>|<channel\|>"
)
_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\r?\n)?(.*?)(?:```|\Z)", re.DOTALL)


def without_reasoning(answer: str) -> str:
    """The template may have opened the block. An answer that ends inside one has said nothing."""
    return _REASONING_START.split(_REASONING_END.split(answer)[-1])[0].strip()


def final_text(answer: str) -> str:
    """Also without a code fence around all of it."""
    text = without_reasoning(answer)
    fenced = _FENCE.match(text)
    return fenced[1].strip() if fenced and fenced.end() == len(text) else text


def fenced_blocks(text: str) -> list[str]:
    return [block.strip() for block in _FENCE.findall(text)]


def folded(text: str) -> str:
    """Case, the amount of space and Unicode's ways to compose a letter do not count."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def is_exact_match(reference: str, answer: str) -> bool:
    return folded(final_text(answer)) == folded(final_text(reference))
