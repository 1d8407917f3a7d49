"""Choosing one answer's next token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from mixtune.errors import UserError
from mixtune.runs.chat import Sampling
from mixtune_trainers.step.generation import sample_tokens

_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_COLDEST = 1e-5


class Sampler:
    def __init__(self, given: Sampling, generation_config: Mapping[str, Any], vocabulary: int) -> None:
        if strange := [token for token in given.logit_bias if not 0 <= token < vocabulary]:
            raise UserError(f"logit_bias names the token {strange[0]}, and the model has {vocabulary:,}.", "logit_bias")
        # As in transformers, only the repetition penalty holds for a model that does not sample by itself.
        used = _NEUTRAL if generation_config.get("do_sample") else ["repetition_penalty"]
        own = {name: generation_config[name] for name in used if generation_config.get(name) is not None}
        chosen = _NEUTRAL | own | given.model_dump(exclude_none=True)
        self._given, self._vocabulary = given, vocabulary
        self._temperature = chosen["temperature"] if chosen["temperature"] >= _COLDEST else 0
        penalty = float(chosen["repetition_penalty"])
        self._repetition = RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None
        self._cuts = [
            *([TopKLogitsWarper(chosen["top_k"])] if chosen["top_k"] > 0 else []),
            *([TopPLogitsWarper(chosen["top_p"])] if chosen["top_p"] < 1 else []),
            *([MinPLogitsWarper(chosen["min_p"])] if chosen["min_p"] > 0 else []),
        ]
        self._draws = np.random.default_rng(None if given.seed is None else given.seed % 2**64)

    def choose(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> int:
        given, scores = self._given, logits[None, : self._vocabulary].to(torch.float32, copy=True)
        if self._repetition:
            scores = self._repetition(torch.tensor([[*prompt, *answer]], device=scores.device), scores)
        if answer and (given.frequency_penalty or given.presence_penalty):
            seen, counts = torch.tensor(answer, device=scores.device).unique(return_counts=True)
            scores[0, seen] -= given.frequency_penalty * counts + given.presence_penalty
        if given.logit_bias:
            scores[0, list(given.logit_bias)] += scores.new_tensor(list(given.logit_bias.values()))
        if not self._temperature:
            return sample_tokens(scores, [0], [0])[0]
        scores /= self._temperature
        for cut in self._cuts:
            scores = cut(None, scores)
        return sample_tokens(scores, [1], [self._draws.random()])[0]
