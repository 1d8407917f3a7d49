"""A step's loss with the model's own answers as one more term."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixtune_data.batch import Example
from mixtune_trainers.engine.engine import Loss
from mixtune_trainers.self_replay.state import OPENING_TOKENS
from mixtune_trainers.step.step import StepOutput

_AFTER_THE_OPENING = 0.25


class WithOwnAnswers:
    """Own answers come in micro-batches of their own, and the mix's loss stays as it is."""

    def __init__(self, mix: Loss, own: Sequence[Example], weight: float) -> None:
        """`own` are those of all ranks."""
        self._mix, self._own = mix, set(own)
        self._scale = weight / max(sum(float(_weights(example).sum()) for example in own), 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return not self._are_own(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        if not self._are_own(examples):
            return self._mix(examples, output)
        weights = torch.from_numpy(np.concatenate([_weights(example) for example in examples]))
        return -self._scale * (output.log_probs * weights.to(output.log_probs.device)).sum()

    def _are_own(self, examples: Sequence[Example]) -> bool:
        return bool(examples) and examples[0] in self._own


def _weights(example: Example) -> NDArray[np.float32]:
    return np.where(np.arange(example.loss_tokens) < OPENING_TOKENS, 1, _AFTER_THE_OPENING).astype(np.float32)
