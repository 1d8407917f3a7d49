"""Has the base model write prompts and answer them, a part at a time.

A part rests in the run folder's `self_replay/`. One that holds nothing of the client's is also kept on the node, for
the next job on that base.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from jinja2 import TemplateError
from pydantic import BaseModel, TypeAdapter, ValidationError

from mixtune.errors import RunError
from mixtune.runs import base_model
from mixtune.runs.storage import Location
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.self_replay.prompts import (
    PASSAGES,
    TOOLS,
    Lead,
    about_passages,
    everyday,
    finished,
    follow_up,
    lead,
    lead_in_form,
    whole_sentences,
)
from mixtune_trainers.self_replay.state import ENGLISH, HELD_OUT, LONGEST_PROMPT, OPENING_TOKENS, Form, SelfReplayState
from mixtune_trainers.step.generation import Request
from mixtune_trainers.training.generator import Generator
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment

PART_PROMPTS = 128
PARTS_A_RANK = 4
"""In one round. A generated token costs a pass over the weights, for few answers as for many."""
LONG_TOKENS = 32
_USERS_TOKENS = 128
_TRIAL_PROMPTS = 24
_TEMPERATURE = 0.8
_ALTERNATIVES = 15
_VERSION = 9


class OwnAnswer(BaseModel):
    prompt: str
    request: str = ""
    """What a long prompt asks about its text."""
    prompt_ids: list[int]
    answer_ids: list[int]
    """With the end of turn, if the answer came to it."""
    alternatives: list[list[int]] = []
    """The next likeliest tokens in the place of each of `answer_ids`."""
    log_probs: list[list[float]] = []
    """The base model's, of each of `answer_ids` and then of its alternatives."""

    def example(self) -> Example:
        ids = np.array([*self.prompt_ids, *self.answer_ids], np.int32)
        alternatives = np.array(self.alternatives, np.int32) if self.alternatives else None
        return Example("", ids, np.arange(len(ids)) >= len(self.prompt_ids), "self-replay", alternatives=alternatives)

    def opening(self) -> Self:
        by_token = ("answer_ids", "alternatives", "log_probs")
        return self.model_copy(update={name: getattr(self, name)[:OPENING_TOKENS] for name in by_token})


class _Asked(NamedTuple):
    texts: Sequence[str]
    """The turns so far."""
    most_tokens: int
    with_tools: bool = False


_PART = TypeAdapter(list[OwnAnswer])


def _answer_tokens(number: int) -> int:
    return LONG_TOKENS if number < HELD_OUT or number % 4 == 0 or lead(number).with_tools else OPENING_TOKENS


def _group_of(number: int) -> list[int]:
    """Those that share their passages, with this one first."""
    return [number - number % PASSAGES + (number + ahead) % PASSAGES for ahead in range(PASSAGES)]


def _for_json(log_prob: float) -> float:
    return round(log_prob, 5) if math.isfinite(log_prob) else -1e4


def answers_key(assignment: Assignment, plan: DataPlan, wording: Wording) -> str:
    """Of all that decides the answers, but for rounding."""
    model, frame = assignment.spec.model, wording.of_prompt("").tokens
    facts = (_VERSION, assignment.model_fingerprint, assignment.spec.tune.quantize, model.new_tokens, frame)
    return hashlib.sha256(repr((*facts, plan.stop_token_ids)).encode()).hexdigest()[:24]


class Writer:
    """Every public method is a collective. Only at step 0 can it write what is not stored."""

    def __init__(
        self, assignment: Assignment, plan: DataPlan, wording: Wording, generator: Generator, ranks: Ranks
    ) -> None:
        self._assignment, self._wording, self._generator, self._ranks = assignment, wording, generator, ranks
        self._shareable = plan.system_prompt is None and not assignment.spec.model.chat_template
        self._limit = min(base_model.context_limit(assignment.spec.model) or 2**31, plan.spec.train.max_length or 2**31)

    def written(self, state: SelfReplayState) -> list[OwnAnswer]:
        """The first `HELD_OUT` are never trained."""
        return self._in_parts(state.key, state.written, self._write, cached=self._shareable)

    def in_form(self, state: SelfReplayState) -> list[OwnAnswer]:
        """The first `HELD_OUT_IN_FORM` are never trained."""
        if (form := state.form) is None:
            return []
        name = "-".join((state.key, *form.languages, str(form.tokens)))
        return self._in_parts(name, form.written, partial(self._write_in_form, form), cached=False)

    def tried(self, state: SelfReplayState, language: str) -> list[tuple[str, str]]:
        """Some prompts in that language, and their answers."""

        def write(numbers: Sequence[int]) -> Iterator[OwnAnswer]:
            prompts = self._prompts({number: lead_in_form(number, [language], long=False) for number in numbers})
            return self._answer([_Asked([prompt], LONG_TOKENS) for prompt in prompts.values()])

        answers = self._in_parts(f"{state.key}-trial-{language}", _TRIAL_PROMPTS, write, cached=self._shareable)
        return [self._exchange(one) for one in answers]

    def answered(self, state: SelfReplayState, prompts: Sequence[str]) -> list[OwnAnswer]:
        """The user's own requests."""
        name = f"{state.key}-{hashlib.sha256(repr(prompts).encode()).hexdigest()[:16]}.json"
        if (part := self._load(name, cached=False) if prompts else []) is None:
            part = list(self._answer([_Asked([prompt], _USERS_TOKENS) for prompt in prompts]))
            self._store(name, part, cached=False)
        return part

    def _in_parts(
        self, name: str, count: int, write: Callable[[Sequence[int]], Iterator[OwnAnswer]], *, cached: bool
    ) -> list[OwnAnswer]:
        spans = [range(first, min(first + PART_PROMPTS, count)) for first in range(0, count, PART_PROMPTS)]
        names = {span: f"{name}-{span.start}-{span.stop}.json" for span in spans}
        parts = {span: self._load(name, cached=cached) for span, name in names.items()}
        missing = [span for span, part in parts.items() if part is None]
        at_once = PARTS_A_RANK * self._ranks.size
        for at in range(0, len(missing), at_once):
            together = missing[at : at + at_once]
            made = write([number for span in together for number in span])
            for span in together:
                parts[span] = part = [next(made) for _ in span]
                self._store(names[span], part, cached=cached)
        return [answer for part in parts.values() for answer in part or ()]

    def _write(self, numbers: Sequence[int]) -> Iterator[OwnAnswer]:
        first = [number for number in numbers if not follow_up(number)]
        written = self._prompts({number: lead(number) for number in first if not everyday(number)})
        asked = [
            _Asked([everyday(number) or written[number]], _answer_tokens(number), lead(number).with_tools)
            for number in first
        ]
        answers = dict(zip(first, self._answer(asked), strict=True))
        later = {
            number: _Asked([*self._exchange(answers[number - 1]), prompt], _answer_tokens(number))
            for number in numbers
            if (prompt := follow_up(number))
        }
        answers.update(zip(later, self._answer(list(later.values())), strict=True))
        return (answers[number] for number in numbers)

    def _write_in_form(self, form: Form, numbers: Sequence[int]) -> Iterator[OwnAnswer]:
        needed = sorted({other for number in numbers for other in _group_of(number)}) if form.tokens else numbers
        leads = {number: lead_in_form(number, form.languages, long=bool(form.tokens)) for number in needed}
        questions = self._prompts(leads)
        prompts = {number: (one, "") for number, one in questions.items()}
        if form.tokens:
            for number, passages in self._passages(questions, form.tokens).items():
                english = leads[number].language == ENGLISH
                prompts[number] = about_passages(number, questions[number], passages, english=english)
        asked = [_Asked([prompts[n][0]], OPENING_TOKENS if n % 4 else LONG_TOKENS) for n in numbers]
        for number, answer in zip(numbers, self._answer(asked), strict=True):
            yield answer.model_copy(update={"request": prompts[number][1]})

    def _passages(self, questions: dict[int, str], tokens: int) -> dict[int, list[str]]:
        """A text of about that length for each. It is joined from short answers, which are written side by side."""
        most = LONGEST_PROMPT // PASSAGES
        asked = {number: (self._wording.of_conversation([one]), most) for number, one in questions.items()}
        passages = {number: whole_sentences(answer) for number, answer in self._sampled(asked).items()}
        lengths = {number: len(self._wording.encoded(one)) for number, one in passages.items()}
        texts = {}
        for number in questions:
            group = _group_of(number)
            totals = list(itertools.accumulate(lengths[one] for one in group))
            count = 1 + min(range(PASSAGES), key=lambda at: abs(totals[at] - tokens))
            texts[number] = [passages[one] for one in group[:count]]
        return texts

    def _prompts(self, leads: dict[int, Lead]) -> dict[int, str]:
        begun = {
            number: self._wording.begun_prompt(one.opening, f"The user asks one short question about {one.topic}.")
            for number, one in leads.items()
        }
        rests = self._sampled({number: (ids, leads[number].most_tokens) for number, ids in begun.items()})
        return {number: finished(leads[number], rest) for number, rest in rests.items()}

    def _sampled(self, asked: Mapping[int, tuple[Sequence[int], int]]) -> dict[int, str]:
        """What follows each beginning, in at most so many tokens. Its number is its seed."""
        requests = [Request(ids, self._room(ids, most), _TEMPERATURE, seed) for seed, (ids, most) in asked.items()]
        made = self._generator.answers(requests, self._wording, may_stop=True)
        return {
            number: self._wording.text(tokens, after=ids)
            for (number, (ids, _)), tokens in zip(asked.items(), made, strict=True)
        }

    def _exchange(self, answer: OwnAnswer) -> tuple[str, str]:
        return answer.prompt, whole_sentences(self._wording.text(answer.answer_ids, after=answer.prompt_ids))

    def _answer(self, asked: Sequence[_Asked]) -> Iterator[OwnAnswer]:
        requests = [self._request(one) for one in asked]
        made = self._generator.draws(requests, self._wording, may_stop=True)
        for one, request, draws in zip(asked, requests, made, strict=True):
            yield OwnAnswer(
                prompt="\n\n".join(one.texts),
                prompt_ids=list(request.prompt),
                answer_ids=[draw.token for draw in draws],
                alternatives=[list(draw.alternatives) for draw in draws],
                log_probs=[list(map(_for_json, draw.log_probs)) for draw in draws],
            )

    def _request(self, asked: _Asked) -> Request:
        try:
            ids = self._wording.of_conversation(asked.texts, TOOLS if asked.with_tools else ())
        except TemplateError:  # A template may refuse tools or an earlier turn.
            ids = self._wording.of_conversation(asked.texts[:1])
        return Request(ids, self._room(ids, asked.most_tokens), alternatives=_ALTERNATIVES)

    def _room(self, prompt: Sequence[int], wanted: int) -> int:
        return max(min(wanted, self._limit - len(prompt)), 0)

    def _places(self, name: str, cached: bool) -> list[Location]:
        from huggingface_hub.constants import HF_HOME

        own = self._assignment.folder.location / "self_replay" / name
        return [own, Location(Path(HF_HOME, "mixtune", "own-answers", name))] if cached else [own]

    def _load(self, name: str, *, cached: bool) -> list[OwnAnswer] | None:
        """By one rank, since another node's cache may hold other roundings."""
        part, places = None, self._places(name, cached and self._assignment.state.step == 0)
        for place in places if self._ranks.rank == 0 else ():
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValidationError):
                part = _PART.validate_json(place.read_bytes())
                if place != places[0]:
                    places[0].write_bytes(_PART.dump_json(part))
                break
        part = self._ranks.gather(part)[0]
        if part is None and self._assignment.state.step:
            raise RunError(f"{places[0]} is missing or damaged, and only the base model could write it. Restore it.")
        return part

    def _store(self, name: str, part: list[OwnAnswer], *, cached: bool) -> None:
        if self._ranks.rank == 0:
            own, *cache = self._places(name, cached)
            own.write_bytes(_PART.dump_json(part))
            for place in cache:
                with suppress(OSError):
                    place.write_bytes(_PART.dump_json(part))
