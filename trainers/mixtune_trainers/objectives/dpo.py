"""Direct preference optimization (Rafailov et al., arXiv 2305.18290), on a chosen and a rejected answer."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from mixtune_trainers.objectives.base import Objective, Scored, agreement


@dataclass(frozen=True)
class Dpo(Objective):
    beta: float
    name = "dpo"
    needs_reference = True

    def loss(self, scored: Scored) -> Tensor:
        loss: Tensor = -F.logsigmoid(self._margin(scored))
        return loss

    def metrics(self, scored: Scored) -> dict[str, float]:
        margin = float(self._margin(scored))
        chosen, rejected = (float(branch.mean()) for branch in scored.branches())
        return {
            "preference_accuracy": agreement(margin),
            "margin": margin,
            "chosen_logp": chosen,
            "rejected_logp": rejected,
        }

    def _margin(self, scored: Scored) -> Tensor:
        chosen, rejected = scored.log_ratios()
        return self.beta * (chosen - rejected)
