"""One step's loss: each source's mean under its objective, weighted by its share of the step's loss tokens.

With cross-entropy alone that is the mean over all targets. It is a sum over examples, so how a batch is divided among
ranks and micro-batches changes nothing.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from mixtune_data.batch import Counts, Example
from mixtune_trainers.engine.engine import MicroBatches
from mixtune_trainers.objectives.base import Objective, Scored
from mixtune_trainers.objectives.sft import CrossEntropy
from mixtune_trainers.step.step import StepOutput
from mixtune_trainers.training.metrics import Values, measure
from mixtune_trainers.training.scoring import ScoredBatch, Scorer, flat


class StepLoss:
    def __init__(
        self, objectives: Mapping[str, Objective], sources: Mapping[str, Counts], mine: MicroBatches, scorer: Scorer
    ) -> None:
        """A collective. `sources` has the step's data over all ranks, and `mine` this rank's part."""
        self._examples = flat(mine)
        self._tokens = max(sum(counts.loss_tokens for counts in sources.values()), 1)
        self._objectives: dict[str, Objective] = {}
        self._weights: dict[str, float] = {}
        for name, counts in sources.items():
            own = [example for example in self._examples if example.source == name]
            self._objectives[name] = objectives[name].for_batch(ScoredBatch(scorer, partial(scorer.gathered, own)))
            self._weights[name] = counts.loss_tokens / self._tokens / max(objectives[name].size(counts), 1)
        compared = {name for name in sources if objectives[name].needs_reference}
        needing = [[example for example in examples if example.source in compared] for examples in mine]
        self._reference = scorer.own_reference(needing) if compared else {}

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return all(isinstance(self._objectives[example.source], CrossEntropy) for example in examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        balancing = output.balancing / self._tokens
        if self.is_summed(examples):
            return balancing - output.log_probs.sum() / self._tokens
        scored = map(self._scored, examples, output.log_probs.split([example.loss_tokens for example in examples]))
        parts = [self._weights[one.example.source] * self._objectives[one.example.source].loss(one) for one in scored]
        return balancing + torch.stack(parts).sum()

    def measured(self, log_probs: Mapping[Example, Tensor]) -> dict[Example, Values]:
        """The loss and the metrics of each of this rank's examples."""
        return {one: measure(self._objectives[one.source], self._scored(one, log_probs[one])) for one in self._examples}

    def _scored(self, example: Example, log_probs: Tensor) -> Scored:
        return Scored(example, log_probs, self._reference.get(example, ()))
