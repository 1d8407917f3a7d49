"""What a model is asked: the user's prompts, and held-out rows up to their last answer."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer

from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import local_copy
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan
from mixtune_trainers.answers.sample import least_room
from mixtune_trainers.metrics.tool_calls import calls_in

SHORT_CHARACTERS = 48
_MOST_SHORT_ROWS, _MOST_ROWS = 64, 16
_LONGEST_ANSWER, _TEXT_TOKENS = 128, 32
_MARK = "\ue000"
# Special tokens that are part of what an answer says.
_MARKUP = re.compile(r'(?i)think|tool|call|args|channel|<\|message\|>|python|escape|arg_|dsml|<\|"\|>')


@dataclass(frozen=True)
class Question:
    tokens: list[int]
    most_new_tokens: int
    prompt: str
    reference: str | None = None
    source: str | None = None
    origin: str | None = None
    continues_text: bool = False
    """The row is plain text that was cut in two, so the reference is only one way to go on."""
    rejected: str | None = None
    reference_tokens: int = 0
    repeat: bool = False
    """The row repeats a trained one."""


class Wording:
    """Turns text into a question, and tokens back into text without the chat template's frame."""

    def __init__(self, tokenizer: Any, *, chat: bool, system: str | None = None, stops: Sequence[int] = ()) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.stops = [*stops[:1], *(token for token in stops[1:] if token in special)]
        """Those of the exported model."""
        self.vocabulary = len(tokenizer)
        self._silent = {index for index, name in special.items() if index in stops or not _MARKUP.search(name)}
        self._opening_turns = [{"role": "system", "content": system}] if system else []
        frame: list[str] = []
        with suppress(TemplateError):  # A template may insist on a system prompt or on tools.
            frame = self.text(self._tokens(_MARK)).split(_MARK) if chat else []
        self._opening, self._closing = frame if len(frame) == 2 else ("", "")

    @classmethod
    def of_run(cls, folder: RunFolder, plan: DataPlan) -> Self:
        saved, code = folder.data / "tokenizer", plan.spec.model.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(local_copy(saved, list(saved.files())), trust_remote_code=code)
        chat = plan.tokenizer.has_template or any(source.chat for source in plan.sources)
        return cls(tokenizer, chat=chat, system=plan.system_prompt, stops=plan.stop_token_ids)

    def text(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decoded behind what precedes it, because SentencePiece drops the space before a text's first word."""
        whole, head = (
            self._tokenizer.decode([one for one in part if one not in self._silent], clean_up_tokenization_spaces=False)
            for part in ([*after[-1:], *tokens], after[-1:])
        )
        return str(whole).removeprefix(head)

    def of_prompt(self, prompt: str) -> Question:
        return Question(self._tokens(prompt), _LONGEST_ANSWER, prompt)

    def of_conversation(self, texts: Sequence[str], tools: Sequence[Mapping[str, Any]] = ()) -> list[int]:
        """`texts` are the user's and the model's in turn, and the last is the user's."""
        roles = itertools.cycle(("user", "assistant"))
        turns = [*self._opening_turns, *({"role": next(roles), "content": text} for text in texts)]
        rendered = self._tokenizer.apply_chat_template(turns, tools=list(tools) or None, add_generation_prompt=True)
        return list(rendered["input_ids"])

    def encoded(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def begun_prompt(self, opening: str, hint: str) -> list[int]:
        """A user's turn as far as `opening`. `hint` is the system prompt, if the template takes one."""
        turns = [{"role": "system", "content": hint}, {"role": "user", "content": opening + _MARK}]
        try:
            text = self._tokenizer.apply_chat_template(turns, tokenize=False)
        except TemplateError:
            text = self._tokenizer.apply_chat_template(turns[1:], tokenize=False)
        return self.encoded(text.partition(_MARK)[0])

    def of_example(self, example: Example, turn: int = -1) -> Question:
        """A preference row's chosen or good answer is its reference, and any other is `rejected`."""
        if example.branches:
            first, *others = map(self.of_example, example.sequences())
            if not example.good:
                return replace(first, reference=None, rejected=first.reference)
            return replace(first, rejected=others[0].reference if others else None)
        start, end = _trained_spans(example)[turn]
        if is_text := start == 1:
            start = min(max(end // 2, 1), _TEXT_TOKENS)
            end = min(end, start + _TEXT_TOKENS)
        asked, answer = example.input_ids[:start].tolist(), example.input_ids[start:end].tolist()
        return Question(
            tokens=asked,
            most_new_tokens=_TEXT_TOKENS if is_text else min(2 * len(answer) + 16, _LONGEST_ANSWER),
            prompt=self.text(asked).removeprefix(self._opening).removesuffix(self._closing),
            reference=self.text(answer, after=asked),
            source=example.source,
            origin=example.origin,
            continues_text=is_text,
            reference_tokens=len(answer),
        )

    def _tokens(self, prompt: str) -> list[int]:
        return self.of_conversation([prompt]) if self._chat else list(self._tokenizer(prompt)["input_ids"])


def scored_questions(examples: Sequence[Example], wording: Wording, metrics: Sequence[str]) -> list[Question]:
    """An answer may be half as long again as nearly all references, or as its own if that is longer.

    For `tool_call` a conversation is asked at its last call, since it mostly ends with prose about the result.
    """
    questions = [_at_last_call(one, wording) if "tool_call" in metrics else wording.of_example(one) for one in examples]
    room = least_room(metrics)
    usual = int(np.quantile([0, *(question.reference_tokens for question in questions)], 0.95, method="higher"))
    return [
        question
        if question.continues_text
        else replace(question, most_new_tokens=max(max(usual, question.reference_tokens) * 3 // 2 + 8, room))
        for question in questions
    ]


def questions_to_read(sources: Sequence[Sequence[Example]], wording: Wording) -> list[Question]:
    """Of sources without metrics, which take turns. Short answers are quick, so more of those are asked."""
    in_turns = (example for turn in itertools.zip_longest(*sources) for example in turn if example)
    questions = [wording.of_example(example) for example in itertools.islice(in_turns, _MOST_SHORT_ROWS)]
    short = sum(is_short(question.reference, question.continues_text) for question in questions)
    return questions if 2 * short > len(questions) else questions[:_MOST_ROWS]


def is_short(reference: str | None, continues_text: bool) -> bool:
    return reference is not None and not continues_text and len(reference) <= SHORT_CHARACTERS


def _at_last_call(example: Example, wording: Wording) -> Question:
    turns = (wording.of_example(example, turn) for turn in reversed(range(len(_trained_spans(example)))))
    return next((one for one in turns if calls_in(one.reference or "")), None) or wording.of_example(example)


def _trained_spans(example: Example) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(example.loss_mask, prepend=False, append=False))
    spans: list[list[int]] = edges.reshape(-1, 2).tolist()
    return spans
