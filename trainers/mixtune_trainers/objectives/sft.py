"""Supervised tuning: cross-entropy, as a mean over targets."""

from torch import Tensor

from mixtune_data.batch import Counts
from mixtune_trainers.objectives.base import Objective, Scored


class CrossEntropy(Objective):
    name = "sft"

    def loss(self, scored: Scored) -> Tensor:
        return -scored.log_probs.sum()

    def size(self, counts: Counts) -> int:
        return counts.loss_tokens
