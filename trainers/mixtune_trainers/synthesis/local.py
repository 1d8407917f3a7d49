"""A writer that is loaded on one device."""

import functools
from collections.abc import Sequence

import torch
from jinja2 import TemplateError

from mixtune.errors import UserError
from mixtune.spec import ModelSpec
from mixtune_data.tokenizer import load_tokenizer
from mixtune_trainers.export.chat import LanguageModel
from mixtune_trainers.metrics.text import without_reasoning
from mixtune_trainers.step.generation import Request
from mixtune_trainers.synthesis.writer import Messages, Reply


class LocalWriter:
    def __init__(self, model: ModelSpec, device: str, param: str) -> None:
        on_gpu = device != "cpu" and torch.cuda.is_available()
        self.at_once, self._param = 128 if on_gpu else 16, param
        try:
            self._model = LanguageModel.load(model, torch.device("cuda" if on_gpu else "cpu"), load_tokenizer(model))
        except torch.OutOfMemoryError:
            raise UserError("The model that writes must fit one GPU. Name a smaller one, or a url.", param) from None

    def replies(self, requests: Sequence[Messages], max_tokens: int, *, is_users_limit: bool = False) -> list[Reply]:
        tokenizer, limit = self._model.tokenizer, self._model.context_limit or 2**31
        render = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, enable_thinking=False)
        try:
            prompts = [render(messages)["input_ids"] for messages in requests]
        except TemplateError as error:
            raise UserError(
                f"The writer's chat template refuses a prompt: {error}. Name another.", self._param
            ) from None
        asked = [Request(prompt, max(min(max_tokens, limit - len(prompt)), 0)) for prompt in prompts]
        made: list[list[int]] = [[] for _ in asked]
        for index, token in self._model.generate(asked):
            made[index].append(token)
        return [
            Reply(without_reasoning(tokenizer.decode(tokens, skip_special_tokens=True)), len(tokens) < one.max_tokens)
            for one, tokens in zip(asked, made, strict=True)
        ]
