"""A writer that is loaded on one device."""

from collections.abc import Sequence

import torch

from mixtune.errors import UserError
from mixtune.spec import ModelSpec
from mixtune_data.examples.codec import Marked
from mixtune_data.examples.rendering import TemplateRefusedError
from mixtune_data.rows.content import Conversation
from mixtune_data.rows.messages import Message
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.tokenizer import encoder_of, load_tokenizer
from mixtune_trainers.export.chat import LanguageModel
from mixtune_trainers.metrics.text import without_reasoning
from mixtune_trainers.sizing.devices import torch_device
from mixtune_trainers.step.generation import Request
from mixtune_trainers.synthesis.writer import Messages, Reply

_VERSION = 2


class LocalWriter:
    def __init__(self, model: ModelSpec, device: str, param: str) -> None:
        place = torch_device(device)
        self.at_once, self._param = 128 if place.type == "cuda" else 16, param
        tokenizer = load_tokenizer(model)
        self._encoder = encoder_of(tokenizer, model)
        try:
            self._model = LanguageModel.load(model, place, tokenizer)
        except torch.OutOfMemoryError:
            raise UserError("The model that writes must fit one GPU. Name a smaller one, or a url.", param) from None

    def replies(self, requests: Sequence[Messages], max_tokens: int, *, is_users_limit: bool = False) -> list[Reply]:
        tokenizer, limit = self._model.tokenizer, self._model.context_limit or 2**31
        texts = [Marked(self._rendered(messages), None) for messages in requests]
        prompts = [ids.tolist() for ids, _ in self._encoder.codec.encode(texts)]
        asked = [Request(prompt, max(min(max_tokens, limit - len(prompt)), 0)) for prompt in prompts]
        made: list[list[int]] = [[] for _ in asked]
        for index, token in self._model.generate(asked):
            made[index].append(token)
        return [
            Reply(without_reasoning(tokenizer.decode(tokens, skip_special_tokens=True)), len(tokens) < one.max_tokens)
            for one, tokens in zip(asked, made, strict=True)
        ]

    def _rendered(self, messages: Messages) -> str:
        conversation = Conversation(
            "chat", [Message(one["role"], one["content"]) for one in messages], [], {"enable_thinking": False}
        )
        try:
            return self._encoder.chat.prompt(conversation, _VERSION)
        except (SkippedRowError, TemplateRefusedError) as error:
            raise UserError(f"The writer cannot be given a prompt. {error.args[-1]}", self._param) from None
