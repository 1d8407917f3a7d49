"""A row as one model's prompt, rendered by the code that renders it for training, and that model's answers."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mixtune.runs import base_model
from mixtune_data.examples.codec import Marked
from mixtune_data.rows.content import Conversation, Passage
from mixtune_data.rows.messages import Message, as_context
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.tokenizer import encoder_of, load_tokenizer
from mixtune_trainers.compare.entrants import Entrant
from mixtune_trainers.compare.rows import Exchange, Item
from mixtune_trainers.export.chat import LanguageModel
from mixtune_trainers.step.generation import Request

_VERSION = 2
_BETWEEN_SHOTS = "\n\n"


class Prompt(NamedTuple):
    tokens: list[int]
    reference_tokens: int
    has_plain_shots: bool


@dataclass(frozen=True)
class Replies:
    texts: list[str]
    cut_off: int
    seconds: float


class Asker:
    def __init__(self, entrant: Entrant, system: str | None, shots: Sequence[Item]) -> None:
        """`system` opens the conversations that have no system prompt."""
        self.entrant, self._system = entrant, system
        self._tokenizer = load_tokenizer(entrant.model)
        self._encoder = encoder_of(self._tokenizer, entrant.model)
        self._shots = [*map(self._form, shots[: entrant.shots])]
        self.context_limit = base_model.context_limit(entrant.model)

    def prompt(self, item: Item) -> Prompt:
        """Raises `SkippedRowError` if the model's template cannot render the row."""
        form = self._form(item)
        marked = self._chat(form) if isinstance(form, Conversation) else self._passage(form)
        ids, trained = self._encoder.codec.encode([marked])[0]
        prefix = self._encoder.facts.prefix_ids if isinstance(form, Passage) else ()
        start = int(trained.argmax())
        tokens = ids[:start].tolist()
        if tuple(tokens[: len(prefix)]) != prefix:
            tokens = [*prefix, *tokens]
        if not tokens:
            raise SkippedRowError("no_prompt", "Nothing precedes the answer.")
        return Prompt(tokens, len(ids) - start, isinstance(form, Passage) and bool(self._shots))

    def answer(
        self, prompts: Sequence[Prompt], max_tokens: int, device: torch.device, say: Callable[[str], None]
    ) -> Replies:
        """Greedily."""
        say(f"Loading {self.entrant.name}")
        model = LanguageModel.load(self.entrant.model, device, self._tokenizer)
        closers = (self._encoder.codec.added_ids.get(closer) for closer in self._encoder.chat.closers[:1])
        stops = {*model.stops, *self._encoder.facts.model_stop_ids, *(one for one in closers if one is not None)}
        model = replace(model, stops=frozenset(stops))
        made: list[list[int]] = [[] for _ in prompts]
        begun, started = 0, time.monotonic()
        for index, token in model.generate([Request(prompt.tokens, max_tokens) for prompt in prompts]):
            if not made[index]:
                begun += 1
                say(f"Answering with {self.entrant.name}: row {begun:,} of {len(prompts):,}")
            made[index].append(token)
        seconds = time.monotonic() - started
        del model
        gc.collect()
        torch.cuda.empty_cache()
        texts, cut_off = [], 0
        for prompt, tokens in zip(prompts, made, strict=True):
            text, has_ended = self._text(prompt, tokens)
            room = min(max_tokens, (self.context_limit or max_tokens + len(prompt.tokens)) - len(prompt.tokens))
            texts.append(text)
            cut_off += len(tokens) >= room and not has_ended
        return Replies(texts, cut_off, seconds)

    def _text(self, prompt: Prompt, tokens: list[int]) -> tuple[str, bool]:
        """With its control tokens, which mark calls and reasoning. After plain shots a model goes on to a next row."""
        decode, last = self._encoder.codec.decode, prompt.tokens[-1:]
        text = decode([*last, *tokens]).removeprefix(decode(last)).strip()
        if not prompt.has_plain_shots:
            return text, False
        most = 1 + max(self._plain(shot)[1].count(_BETWEEN_SHOTS) for shot in self._shots)
        parts = text.split(_BETWEEN_SHOTS)
        return _BETWEEN_SHOTS.join(parts[:most]), len(parts) > most

    def _form(self, item: Item) -> Exchange:
        return item.exchange if self._encoder.facts.has_template else item.untemplated

    def _chat(self, conversation: Conversation) -> Marked:
        *asked, answer = conversation.messages
        system = [one for one in asked[:1] if one.role == "system"]
        solved = [one for shot in self._shots for one in self._turns(shot) if one.role != "system"]
        opening = system or ([Message("system", self._system)] if self._system else [])
        messages = [*opening, *as_context([*solved, *asked[len(system) :]]), replace(answer, masked=())]
        text, spans, _ = self._encoder.chat.render(replace(conversation, messages=messages), _VERSION)
        return Marked(text, spans)

    def _passage(self, passage: Passage) -> Marked:
        solved = "".join("".join(self._plain(shot)).rstrip() + _BETWEEN_SHOTS for shot in self._shots)
        asked, answer = self._plain(passage)
        return Marked(solved + asked + answer, [(len(solved + asked), len(solved + asked + answer))])

    def _turns(self, shot: Exchange) -> list[Message]:
        if isinstance(shot, Conversation):
            return shot.messages
        return [Message("user", shot.text[: shot.answer_start]), Message("assistant", shot.text[shot.answer_start :])]

    def _plain(self, form: Exchange) -> tuple[str, str]:
        """The question and the answer, as text in which only a source's `template` can write a control token."""
        if isinstance(form, Conversation):
            *asked, answer = (self._encoder.codec.escape(one.content) for one in form.messages)
            return "".join(f"{one}\n" for one in asked), answer
        text, spans = self._encoder.passage(form)
        start = spans[0][0] if spans else 0
        return text[:start], text[start:]
