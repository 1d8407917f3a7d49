"""Talking to a tuned model, loaded the way its export will be."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.model_files import read_json
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.imports import peft_without_bitsandbytes
from mixtune_trainers.models.build import build_model
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.generation import Request, generate
from mixtune_trainers.step.native.library import cpu_flags
from mixtune_trainers.step.step import Step


def inference_step(module: nn.Module, dtype: torch.dtype) -> Step:
    native = next(module.parameters()).is_cpu and cpu_flags() is not None
    return build_step(module.requires_grad_(False), dtype=dtype, compile=native).eval()


def inference_dtype(model: ModelSpec, device: torch.device) -> torch.dtype:
    half = device.type == "cuda" and model.factory is None and torch.cuda.is_bf16_supported()
    return torch.bfloat16 if half else torch.float32


def load_module(model: ModelSpec, device: torch.device, *, four_bit: bool = False) -> nn.Module:
    folder, below = base_model.fetch(model, weights=True), base_model.adapter_base(model)
    tune = TuneSpec(quantize="4bit", rank=1) if four_bit else TuneSpec(method="full")
    built: Any = build_model(below or model, tune, dtype=inference_dtype(model, device), device=device, seed=0)
    module: nn.Module = built.unload() if four_bit else built  # Only a base beneath adapters is quantised.
    if below is not None:  # Not merged, which would round a small change away in a bf16 base.
        from peft import PeftModel

        with nullcontext() if four_bit else peft_without_bitsandbytes():
            module = PeftModel.from_pretrained(module, folder).get_base_model()
    return module


@dataclass(frozen=True)
class LanguageModel:
    step: Step
    tokenizer: Any
    stops: frozenset[int]
    context_limit: int | None

    @classmethod
    def load(cls, model: ModelSpec, device: torch.device | None = None, tokenizer: Any = None) -> "LanguageModel":
        device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        module, dtype = load_module(model, device), inference_dtype(model, device)
        folder = base_model.fetch(model, weights=False)
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        settings = folder / "generation_config.json"
        stops = read_json(settings).get("eos_token_id") if settings.exists() else None
        stops = stops if isinstance(stops, list) else [tokenizer.eos_token_id if stops is None else stops]
        return cls(inference_step(module, dtype), tokenizer, frozenset(stops), base_model.context_limit(model))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, int]]:
        """Each token with its request's index. An answer also ends where the model's context does."""
        if limit := self.context_limit:
            requests = [replace(one, max_tokens=min(one.max_tokens, limit - len(one.prompt))) for one in requests]
        return generate(self.step, requests, self.stops, len(self.tokenizer))


@dataclass
class Chat:
    """With a chat template each message adds to what was said; without one, each is continued on its own."""

    model: LanguageModel
    system: str | None = None
    max_tokens: int = 512
    temperature: float = 0.0
    raw: bool = False
    """Continue the text even if there is a template."""
    turns: list[dict[str, str]] = field(default_factory=list)

    def reply(self, message: str) -> Iterator[str]:
        """The answer, in pieces as it is made."""
        turns = [*self.turns, {"role": "user", "content": message}]
        prompt, limit = self._prompt(turns), self.model.context_limit
        while limit is not None and len(prompt) > max(limit - self.max_tokens, limit // 2) and len(turns) > 1:
            turns = turns[2:]  # Forget the oldest exchange.
            prompt = self._prompt(turns)
        if limit is not None and len(prompt) >= limit:
            raise UserError(f"That message has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it.")
        # Decoded after the prompt's end, because SentencePiece drops the space before a text's first word.
        tokens, answer = prompt[-1:], ""
        skipped = len(self._text(tokens))
        for _, token in self.model.generate([Request(prompt, self.max_tokens, self.temperature, secrets.randbits(64))]):
            tokens.append(token)
            text = self._text(tokens)[skipped:].rstrip("\ufffd")  # A character may take several tokens.
            yield text[len(answer) :]
            answer = text
        self.turns = [*turns, {"role": "assistant", "content": answer}]

    def _text(self, tokens: list[int]) -> str:
        return str(self.model.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        tokenizer = self.model.tokenizer
        if self.raw or not tokenizer.chat_template:
            return list(tokenizer(turns[-1]["content"])["input_ids"])
        system = [{"role": "system", "content": self.system}] if self.system else []
        return list(tokenizer.apply_chat_template(system + turns, add_generation_prompt=True)["input_ids"])
