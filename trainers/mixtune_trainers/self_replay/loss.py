"""A step's loss with the model's own answers as one more term."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mixtune_data.batch import Example
from mixtune_trainers.engine.engine import Loss
from mixtune_trainers.step.step import StepOutput

# The pull on a token grows with its distance from the base. At this many nats it is this many times cross-entropy's.
_FULL_PULL_AT, _FULL_PULL = 0.5, 6


class WithOwnAnswers:
    """The mix's loss stays as it is.

    Each own token is held to the log-probability that the base gave it. Cross-entropy would raise it without end, and
    so change the very answers that it is meant to keep.
    """

    def __init__(self, mix: Loss, own: Mapping[Example, Sequence[float]], weight: float) -> None:
        """`own` are those of all ranks, with the base's log-probabilities."""
        self._mix, self._own = mix, own
        self._scale = _FULL_PULL * weight / max(sum(example.loss_tokens for example in own), 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return self._own.keys().isdisjoint(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        """In a micro-batch, own answers come after the mix's examples."""
        own = [example for example in examples if example in self._own]
        if not own:
            return self._mix(examples, output)
        base = torch.tensor([value for example in own for value in self._own[example]])
        of_mix, of_own = output.log_probs.split([len(output.log_probs) - len(base), len(base)])
        term = self._scale * F.smooth_l1_loss(of_own, base.to(of_own.device), reduction="sum", beta=_FULL_PULL_AT)
        others = examples[: -len(own)]
        return term + self._mix(others, output._replace(log_probs=of_mix)) if others else term
