"""KTO (Ethayarajh et al., arXiv 2402.01306), on single answers that are marked as good or bad."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mixtune_data.batch import Example
from mixtune_trainers.objectives.base import Objective, Scored, SourceBatch, agreement


@dataclass(frozen=True)
class Kto(Objective):
    beta: float
    good_share: float
    """Of the source's rows. Good and bad ones weigh the same in total, so that the commoner kind does not win."""
    max_length: int
    baseline: float = 0.0
    """How far the model has moved on any answer at all. A good answer should gain more than this, a bad one less."""
    name = "kto"
    needs_reference = True

    def loss(self, scored: Scored) -> Tensor:
        share = self.good_share if scored.example.good else 1 - self.good_share
        weight = 0.5 / share if 0 < share < 1 else 1.0
        return weight * torch.sigmoid(-self._margin(scored))

    def metrics(self, scored: Scored) -> dict[str, float]:
        margin, kind = float(self._margin(scored)), "chosen" if scored.example.good else "rejected"
        return {
            "preference_accuracy": agreement(margin),
            "margin": margin,
            f"{kind}_logp": float(scored.log_probs.mean()),
        }

    def for_batch(self, batch: SourceBatch) -> Self:
        """Estimates the baseline on each prompt with another row's answer. Which one depends on no layout."""
        rows = sorted(batch.examples(), key=lambda example: example.digest)
        if len(rows) < 2:
            return self
        mismatched = [self._joined(row, rows[index - 1]) for index, row in enumerate(rows)]
        return replace(self, baseline=max(0.0, fmean(batch.log_ratios(mismatched))))

    def _margin(self, scored: Scored) -> Tensor:
        (log_ratio,) = scored.log_ratios()
        return (self.beta if scored.example.good else -self.beta) * (log_ratio - self.baseline)

    def _joined(self, asking: Example, answering: Example) -> Example:
        prompt, answer = slice(asking.branches[0] + 1), slice(answering.branches[0] + 1, None)
        ids = np.concatenate([asking.input_ids[prompt], answering.input_ids[answer]])
        mask = np.concatenate([asking.loss_mask[prompt], answering.loss_mask[answer]])
        return Example(asking.source, ids[: self.max_length], mask[: self.max_length])
