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
from mixtune_trainers.self_replay.state import HELD_OUT

PROMPT_TOKENS = 18
_ASKING = re.compile(r"(Wh|How|Is|Are|Do|Can|Could|Should|Will|Quelle|Comment|¿|Was|Wie)")
_WORD = re.compile(r"\w{4,}")

_FOLLOW_UPS = (
    "Why is that?",
    "Say that more simply.",
    "Are you sure?",
    "Tell me more.",
    "Can you give an example?",
    "Make it shorter.",
    "What did I just ask you?",
)
# A tool's name, what it does, its argument, and the opening of a request for it.
_TOOLS = (
    ("get_weather", "The weather in a city.", "city", "What is the weather like in"),
    ("search", "Searches the web.", "query", "Search the web for"),
    ("remind", "Sets a reminder.", "text", "Remind me to"),
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {argument: {"type": "string", "description": f"The {argument}."}},
                "required": [argument],
            },
        },
    }
    for name, description, argument, _ in _TOOLS
]


class Lead(NamedTuple):
    opening: str
    topic: str
    with_tools: bool


@functools.cache
def _lines(name: str) -> list[str]:
    return files("mixtune_trainers.self_replay").joinpath(name).read_text("utf-8").splitlines()


def lead(number: int) -> Lead:
    """The openings take turns."""
    openings, topics = _lines("openings.txt"), _lines("topics.txt")
    turn, place = divmod(number, len(openings))
    opening = openings[permutation(len(openings), 0, "openings", turn)[place]]
    topic = topics[permutation(len(openings), 0, "topics", turn)[place] % len(topics)]
    if number % 32 == 3:  # Half of the prompts that come with tools ask for one.
        opening = _TOOLS[number // 32 % len(_TOOLS)][-1]
    return Lead(opening, topic, with_tools=number % 16 == 3)


def follow_up(number: int) -> str | None:
    """Some prompts go on from the exchange before them."""
    return _FOLLOW_UPS[number // 8 % len(_FOLLOW_UPS)] if number % 8 == 5 else None


def everyday(number: int) -> str | None:
    """Most held-out prompts are given. Answers are lost on short questions first, and the model writes long ones."""
    places = [place for place in range(HELD_OUT) if place % 8 not in (3, 5, 7)]
    return dict(zip(places, _lines("everyday.txt"), strict=True)).get(number)


def whole_sentences(answer: str) -> str:
    """Of an answer that was cut off, as the earlier turn of a conversation."""
    whole = re.match(r"(?s).*[.!?。](?=\s|$)", answer)
    return (whole[0] if whole else answer).strip()


def finished(opening: str, continuation: str) -> str:
    """The first sentence, since the model may go on to another or be cut off in it."""
    if opening.endswith(":"):  # What it announces often comes on the next line.
        continuation = " " + continuation.lstrip()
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
