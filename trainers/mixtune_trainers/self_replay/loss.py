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
    """The mix's loss stays as it is."""

    def __init__(self, mix: Loss, own: Sequence[Example], weight: float) -> None:
        """`own` are those of all ranks."""
        self._mix, self._own = mix, set(own)
        self._scale = weight / max(sum(float(_weights(example).sum()) for example in own), 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return self._own.isdisjoint(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        """In a micro-batch, own answers come after the mix's examples."""
        own = [example for example in examples if example in self._own]
        if not own:
            return self._mix(examples, output)
        weights = torch.from_numpy(np.concatenate([_weights(example) for example in own]))
        of_mix, of_own = output.log_probs.split([len(output.log_probs) - len(weights), len(weights)])
        term: Tensor = -self._scale * (of_own * weights.to(of_own.device)).sum()
        others = examples[: -len(own)]
        return term + self._mix(others, output._replace(log_probs=of_mix)) if others else term


def _weights(example: Example) -> NDArray[np.float32]:
    return np.where(np.arange(example.loss_tokens) < OPENING_TOKENS, 1, _AFTER_THE_OPENING).astype(np.float32)
