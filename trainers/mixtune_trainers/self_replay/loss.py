"""A step's loss with the model's own answers as one more term."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mixtune_data.batch import Example
from mixtune_trainers.engine.engine import Loss
from mixtune_trainers.step.step import StepOutput

# The weights of the two terms. They are large, since a divergence of 0.01 already changes one answer in four.
_DIVERGENCE, _HUBER = 20, 2
_HUBER_NATS = 0.5

BaseLogProbs = Mapping[Example, Tensor]
"""[targets, 1 + alternatives] of each example."""


class WithOwnAnswers:
    """The mix's loss stays as it is.

    A KL divergence holds the odds among the base's likeliest tokens. It cannot see probability that goes to any other,
    so a Huber loss holds the likeliest one's log-probability. Cross-entropy would raise that without end, and so change
    the very answers that it is meant to keep.
    """

    def __init__(self, mix: Loss, own: BaseLogProbs, weight: float) -> None:
        """`own` are those of all ranks."""
        self._mix, self._own = mix, own
        self._scale = weight / max(sum(example.loss_tokens for example in own), 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return self._own.keys().isdisjoint(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        """In a micro-batch, own answers come after the mix's examples."""
        own = [example for example in examples if example in self._own]
        if not own:
            return self._mix(examples, output)
        base = torch.cat([self._own[example] for example in own]).to(output.log_probs.device)
        of_mix, of_own = output.log_probs.split([len(output.log_probs) - base.numel(), base.numel()])
        term = self._scale * _distance(of_own.view_as(base), base)
        others = examples[: -len(own)]
        return term + self._mix(others, output._replace(log_probs=of_mix)) if others else term


def _distance(now: Tensor, base: Tensor) -> Tensor:
    divergence = F.kl_div(now.log_softmax(1), base.log_softmax(1), reduction="sum", log_target=True)
    huber = F.smooth_l1_loss(now[:, 0], base[:, 0], reduction="sum", beta=_HUBER_NATS)
    return _DIVERGENCE * divergence + _HUBER * huber
