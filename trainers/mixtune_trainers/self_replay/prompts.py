"""The prompts that a model writes for itself. Pure.

Left to begin as it likes, a small model begins nearly every prompt alike. So each is given its first words and a topic.
"""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from mixtune_data.order import permutation

PROMPT_TOKENS = 18
_ASKING = re.compile(r"(Wh|How|Is|Are|Do|Can|Could|Should|Will|Quelle|Comment|¿|Was|Wie)")
_WORD = re.compile(r"\w{4,}")


class Lead(NamedTuple):
    opening: str
    topic: str


@functools.cache
def _lines(name: str) -> list[str]:
    return files("mixtune_trainers.self_replay").joinpath(name).read_text("utf-8").splitlines()


def lead(number: int) -> Lead:
    """Every opening is used once before any is used again."""
    openings, topics = _lines("openings.txt"), _lines("topics.txt")
    turn, place = divmod(number, len(openings))
    opening = permutation(len(openings), 0, "openings", turn)[place]
    return Lead(openings[opening], topics[permutation(len(openings), 0, "topics", turn)[place] % len(topics)])


def finished(opening: str, continuation: str) -> str:
    """The first sentence, since the model may go on to another or be cut off in it."""
    text = opening + re.split(r"\n|(?<=[?？])|(?<=\.) ", continuation, maxsplit=1)[0].rstrip().rstrip("\ufffd")
    return text if text[-1] in ".!?？。" else text + ("?" if _ASKING.match(opening) else ".")


def belongs_to_task(prompts: Sequence[str], task: Sequence[str]) -> list[bool]:
    """Whether each prompt has the words that mark the client's prompts. Its old answer would fight the lesson."""
    words = [set(_WORD.findall(prompt.lower())) for prompt in prompts]
    general = Counter(word for own in words for word in own)
    clients = Counter(word for prompt in task for word in set(_WORD.findall(prompt.lower())))
    marks = {
        word
        for word, count in clients.items()
        if count >= max(2, 0.03 * len(task)) and count / len(task) > 4 * general[word] / max(len(prompts), 1)
    }
    return [len(own & marks) >= min(2, len(own) / 3) > 0 for own in words]
