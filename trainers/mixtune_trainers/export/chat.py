"""Talking to a tuned model, loaded the way its export will be."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.model_files import read_json
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models.build import build_model


@dataclass(frozen=True)
class LanguageModel:
    module: nn.Module
    tokenizer: Any
    stops: frozenset[int]
    context_limit: int | None
    device: torch.device

    @classmethod
    def load(cls, model: ModelSpec, device: torch.device | None = None) -> "LanguageModel":
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        half = device.type == "cuda" and model.factory is None and torch.cuda.is_bf16_supported()
        folder, below = base_model.fetch(model, weights=True), base_model.adapter_base(model)
        dtype = torch.bfloat16 if half else torch.float32
        module = build_model(below or model, TuneSpec(method="full"), dtype=dtype, device=device, seed=0)
        if below is not None:  # Not merged, which would round a small change away in a bf16 base.
            from peft import PeftModel

            module = PeftModel.from_pretrained(module, folder).get_base_model()
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        settings = folder / "generation_config.json"
        stops = read_json(settings).get("eos_token_id") if settings.exists() else None
        stops = stops if isinstance(stops, list) else [tokenizer.eos_token_id if stops is None else stops]
        return cls(module.eval(), tokenizer, frozenset(stops), base_model.context_limit(model), device)

    def continuation(self, prompt: list[int], max_tokens: int, temperature: float) -> Iterator[int]:
        """The tokens that follow, without the one that stops them. At temperature 0, always the likeliest."""
        tokens, cache = list(prompt), None
        room = max_tokens if self.context_limit is None else min(max_tokens, self.context_limit - len(prompt))
        for _ in range(room):
            logits, cache = self._next_logits(tokens, cache)
            token = int(torch.multinomial((logits / temperature).softmax(-1), 1) if temperature else logits.argmax())
            if token in self.stops:
                return
            tokens.append(token)
            yield token

    @torch.no_grad()
    def _next_logits(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        unseen = torch.tensor([tokens if cache is None else tokens[-1:]], device=self.device)
        if isinstance(self.module, PreTrainedModel):
            # A model's own code may know the cache only by its older name.
            name = "cache" if "cache" in inspect.signature(self.module.forward).parameters else "past_key_values"
            output = self.module(input_ids=unseen, use_cache=True, **{name: cache})
            logits, cache = output.logits, output.get(name, output.get("past_key_values"))
        else:
            output = self.module(unseen)
            logits = output if isinstance(output, Tensor) else output[0]
        # Embeddings are often padded with rows that are no token.
        return logits[0, -1, : len(self.tokenizer)].float(), cache


@dataclass
class Conversation:
    """With a chat template each message adds to what was said; without one, each is continued on its own."""

    speaker: LanguageModel
    system: str | None = None
    max_tokens: int = 512
    temperature: float = 0.0
    raw: bool = False
    """Continue the text even if there is a template."""
    turns: list[dict[str, str]] = field(default_factory=list)

    def reply(self, message: str) -> Iterator[str]:
        """The answer, in pieces as it is made."""
        turns = [*self.turns, {"role": "user", "content": message}]
        prompt, limit = self._prompt(turns), self.speaker.context_limit
        while limit is not None and len(prompt) > max(limit - self.max_tokens, limit // 2) and len(turns) > 1:
            turns = turns[2:]  # Forget the oldest exchange.
            prompt = self._prompt(turns)
        if limit is not None and len(prompt) >= limit:
            raise UserError(f"That message has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it.")
        # Decoded after the prompt's end, because SentencePiece drops the space before a text's first word.
        tokens, answer = prompt[-1:], ""
        skipped = len(self._text(tokens))
        for token in self.speaker.continuation(prompt, self.max_tokens, self.temperature):
            tokens.append(token)
            text = self._text(tokens)[skipped:].rstrip("\ufffd")  # A character may take several tokens.
            yield text[len(answer) :]
            answer = text
        self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _text(self, tokens: list[int]) -> str:
        return str(self.speaker.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        tokenizer = self.speaker.tokenizer
        if self.raw or not tokenizer.chat_template:
            return list(tokenizer(turns[-1]["content"])["input_ids"])
        system = [{"role": "system", "content": self.system}] if self.system else []
        return list(tokenizer.apply_chat_template(system + turns, add_generation_prompt=True)["input_ids"])
