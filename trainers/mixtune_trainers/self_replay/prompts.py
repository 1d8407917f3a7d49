"""The prompts that a model writes for itself. Pure.

Left to begin as it likes, a small model begins nearly every prompt alike. So each is given its first words and a topic.
"""

import functools
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from mixtune_data.order import permutation
from mixtune_trainers.self_replay.state import ENGLISH, HELD_OUT

PASSAGES = 8
"""So many long prompts are put together from the same passages."""
_ASKING = re.compile(r"(Wh|How|Is|Are|Do|Can|Could|Should|Will|Quelle|Comment|¿|Was|Wie)")
_OPEN_QUESTION = re.compile("Wh|How")
_SHORT, _OTHERS = (0, 1, 6), (2, 3, 4, 7)
"""Of every eight prompts, the places of the short questions, and of the others that are no follow-up."""
_FIRST_CLAUSE = re.compile(r"\s*\S+\s+[^\s,]+.*?(?=,| (that|and|which|when|with|for|in|to|of)\b)")
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts without spaces between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese."""
_WORD = re.compile(rf"[^\W{_UNSPACED}]{{4,}}")
_PAIR = re.compile(rf"(?=([{_UNSPACED}]{{2}}))")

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
    with_tools: bool = False
    language: str = ENGLISH
    short: bool = False
    """The prompt ends with its first clause. Answers are lost on such questions first, and a model writes long ones."""

    @property
    def most_tokens(self) -> int:
        """Of the rest of the prompt. Most tokenizers take more for other languages."""
        return 18 if self.language == ENGLISH else 28


@functools.cache
def _lines(name: str) -> list[str]:
    return files("mixtune_trainers.self_replay").joinpath(name).read_text("utf-8").splitlines()


def lead(number: int) -> Lead:
    """The openings take turns."""
    places = _SHORT if (short := number % 8 in _SHORT) else _OTHERS
    openings = [one for one in _lines("openings.txt") if not short or _OPEN_QUESTION.match(one)]
    turn, place = divmod(number // 8 * len(places) + bisect_left(places, number % 8), len(openings))
    opening, topics = openings[permutation(len(openings), 0, "openings", turn)[place]], _lines("topics.txt")
    topic = topics[permutation(len(openings), 0, "topics", turn)[place] % len(topics)]
    if number % 32 == 3:  # Half of the prompts that come with tools ask for one.
        opening = _TOOLS[number // 32 % len(_TOOLS)][-1]
    return Lead(opening, topic, with_tools=number % 16 == 3, short=short)


@functools.cache
def foreign_openings() -> dict[str, list[str]]:
    """By language. They are model-written."""
    return {language: openings for language, *openings in (line.split("|") for line in _lines("foreign_openings.txt"))}


def lead_in_form(number: int, languages: Sequence[str], *, long: bool) -> Lead:
    """The languages take turns. The passages of a long prompt have one topic and language."""
    subject = number // PASSAGES if long else number
    language = languages[subject % len(languages)]
    openings = _lines("openings.txt") if language == ENGLISH else foreign_openings()[language]
    turn, place = divmod(number, len(openings))
    opening = openings[permutation(len(openings), 0, "form", turn)[place]]
    return Lead(opening, lead(subject).topic, language=language)


def about_passages(number: int, question: str, passages: Sequence[str], *, english: bool) -> tuple[str, str]:
    """A long prompt, and the request in it. The first passage is the model's answer to `question`."""
    requests = _lines("requests.txt")
    request = requests[number // 3 % len(requests)] if english and number % 3 else question
    text = ("\n\n" if number % 5 == 0 else " ").join(passages)
    return "\n\n".join((text, request) if number % 2 else (request, text)), request


def follow_up(number: int) -> str | None:
    """Some prompts go on from the exchange before them."""
    return _FOLLOW_UPS[number // 8 % len(_FOLLOW_UPS)] if number % 8 == 5 else None


def everyday(number: int) -> str | None:
    """Most held-out prompts are given. They are short questions such as people ask."""
    places = [place for place in range(HELD_OUT) if place % 8 not in (3, 5, 7)]
    return dict(zip(places, _lines("everyday.txt"), strict=True)).get(number)


def whole_sentences(answer: str) -> str:
    """Of an answer that was cut off, as the earlier turn of a conversation."""
    whole = re.match(r"(?s).*[.!?。](?=\s|$)", answer)
    return (whole[0] if whole else answer).strip()


def finished(lead: Lead, continuation: str) -> str:
    """The first sentence, since the model may go on to another or be cut off in it."""
    opening = lead.opening
    if lead.short and (clause := _FIRST_CLAUSE.match(continuation)):
        continuation = clause[0]
    if opening.endswith(":"):  # What it announces often comes on the next line.
        continuation = " " + continuation.lstrip()
    text = opening + re.split(r"\n|(?<=[?？])|(?<=\.) ", continuation, maxsplit=1)[0].rstrip().rstrip("\ufffd")
    return text if text[-1] in ".!?？。" else text + ("?" if _ASKING.match(opening) else ".")


def belongs_to_task(prompts: Sequence[str], task: Sequence[str], requests: Sequence[str] = ()) -> list[bool]:
    """Whether each prompt has the words that mark the client's prompts. Its old answer would fight the lesson.

    With `requests`, only that part of each prompt is judged, since a long text has some of those words by chance.
    """
    general, clients = (Counter(word for one in texts for word in _words(one)) for texts in (prompts, task))
    marks = {
        word
        for word, count in clients.items()
        if count >= max(2, 0.03 * len(task)) and count / len(task) > 4 * general[word] / max(len(prompts), 1)
    }
    return [len(own & marks) >= min(2, len(own) / 3) > 0 for own in map(_words, requests or prompts)]


def _words(text: str) -> set[str]:
    return {*_WORD.findall(text.lower()), *_PAIR.findall(text)}
