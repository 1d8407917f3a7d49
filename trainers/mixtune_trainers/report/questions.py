"""What both models are asked: the user's prompts, and held-out rows up to their last answer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mixtune_data.batch import Example

SHORT_CHARACTERS = 48
_MOST_SHORT_ROWS, _MOST_ROWS = 64, 16
_LONGEST_ANSWER, _TEXT_TOKENS = 128, 32
_MARK = "\ue000"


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

    @property
    def is_short(self) -> bool:
        return self.reference is not None and not self.continues_text and len(self.reference) <= SHORT_CHARACTERS


class Wording:
    """Turns text into a question, and tokens back into text without the chat template's frame."""

    def __init__(self, tokenizer: Any, *, chat: bool, system: str | None = None) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        self._opening_turns = [{"role": "system", "content": system}] if system else []
        frame = self.text(self._tokens(_MARK)).split(_MARK) if chat else []
        self._opening, self._closing = frame if len(frame) == 2 else ("", "")

    def text(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decoded behind what precedes it, because SentencePiece drops the space before a text's first word."""
        whole, head = (
            str(self._tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False))
            for part in ([*after[-1:], *tokens], list(after[-1:]))
        )
        return whole.removeprefix(head)

    def of_prompt(self, prompt: str) -> Question:
        return Question(self._tokens(prompt), _LONGEST_ANSWER, prompt)

    def of_example(self, example: Example) -> Question:
        """A preference row's chosen or good answer is its reference, and any other is `rejected`."""
        if example.branches:
            first, *others = map(self.of_example, example.sequences())
            if not example.good:
                return replace(first, reference=None, rejected=first.reference)
            return replace(first, rejected=others[0].reference if others else None)
        edges = np.flatnonzero(np.diff(example.loss_mask, prepend=False, append=False))
        start, end = map(int, edges[-2:])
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
        )

    def _tokens(self, prompt: str) -> list[int]:
        if not self._chat:
            return list(self._tokenizer(prompt)["input_ids"])
        turns = [*self._opening_turns, {"role": "user", "content": prompt}]
        return list(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])


def held_out_questions(examples: Mapping[str, Sequence[Example]], wording: Wording) -> list[Question]:
    """The sources take turns. Short answers are quick and can be scored, so more of those are asked."""
    in_turns = (example for turn in itertools.zip_longest(*examples.values()) for example in turn if example)
    questions = [wording.of_example(example) for example in itertools.islice(in_turns, _MOST_SHORT_ROWS)]
    return questions if mostly_short(questions) else questions[:_MOST_ROWS]


def mostly_short(questions: Sequence[Question]) -> bool:
    return 2 * sum(question.is_short for question in questions) > len(questions)
