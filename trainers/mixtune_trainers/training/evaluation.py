"""Held-out loss and metrics. Every example counts once, whatever the number of workers."""

from collections.abc import Mapping, Sequence
from functools import partial

from mixtune.runs.events import SourceEval
from mixtune_data.batch import Counts, Example
from mixtune_trainers.objectives.base import Objective, Scored
from mixtune_trainers.objectives.sft import CrossEntropy
from mixtune_trainers.training.base_results import BaseResults
from mixtune_trainers.training.metrics import Totals, Values, measure
from mixtune_trainers.training.scoring import ScoredBatch, Scorer

HeldOut = Mapping[str, Sequence[Example]]


class Evaluator:
    def __init__(self, objectives: Mapping[str, Objective], scorer: Scorer) -> None:
        self._objectives = objectives
        self._scorer = scorer

    def values(self, held_out: HeldOut, base: BaseResults | None = None) -> dict[str, list[Values]]:
        """Of each example, on every rank. A collective. At step 0, `base` may know them."""
        values = {}
        for name, examples in held_out.items():
            objective = self._objectives[name]
            compute = partial(self._values, objective)
            if base and isinstance(objective, CrossEntropy):
                values[name] = base.of(examples, compute, kind="cross-entropy", content=lambda one: one.digest)
            else:
                values[name] = compute(examples)
        return values

    def results(self, held_out: HeldOut, values: Mapping[str, Sequence[Values]]) -> dict[str, SourceEval]:
        results = {}
        for name, examples in held_out.items():
            counts, totals = Counts.of(examples), Totals.of(values[name])
            loss = totals.loss(self._objectives[name], counts)
            results[name] = SourceEval(loss=loss, loss_tokens=counts.loss_tokens, metrics=totals.metrics())
        return results

    def _values(self, objective: Objective, examples: Sequence[Example]) -> list[Values]:
        objective = objective.for_batch(ScoredBatch(self._scorer, lambda: examples))
        reference = self._scorer.held_out_reference(examples) if objective.needs_reference else [()] * len(examples)
        scored = map(Scored, examples, self._scorer.log_probs(examples), reference)
        return [measure(objective, one) for one in scored]
