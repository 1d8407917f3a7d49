"""Which held-out rows are evaluated. Sizes follow from token counts and never from the clock, so a resumed run agrees.

Costs are counted in tokens of a forward pass.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from mixtune.spec import JobSpec
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan
from mixtune_trainers.budget.probes import FORWARD_PASSES_IN_A_STEP, rows_of

HeldOut = Mapping[str, Sequence[Example]]

# A base model works a sum out or indents its JSON where the reference is terse, and would seem worse if cut off.
_LEAST_ROOM = {"number": 256, "judge": 256, "json": 128, "tool_call": 128}
GENERATED_TOKEN = 4
_PASS_OVER_WEIGHTS = 48  # As measured on a CPU. A GPU computes more tokens in that time.
_LOSS_SHARE, _LOSS_TOKENS, _LOSS_ROWS = 0.25, 16_000, 32
_STEERING_ROWS = 512
_DURING_TOKENS, _DURING_ROWS, _SELECTING_ROWS = 2_000, 8, 64
_FINAL_SHARE, _FINAL_ROWS = 0.1, 16
_FINAL_TOKENS, _FINAL_TOKENS_OF_CHOSEN_ROWS = 40_000, 400_000


class Sample(BaseModel):
    """Numbers of rows by source, each the start of one seeded order. They are fixed at step 0."""

    loss: dict[str, int] = {}
    """For held-out loss, where that is not all rows."""
    during: dict[str, int] = {}
    """Answered at each evaluation."""
    final: dict[str, int] = {}
    """Answered by the base model and by the delivered one."""

    @classmethod
    def of(cls, spec: JobSpec, plan: DataPlan, held_out: HeldOut, repeats: HeldOut) -> Self:
        sample, training, evaluations = cls(), _training_cost(plan), evaluations_of(spec, plan)
        scored = {source.name: source.metrics for source in plan.sources if source.metrics and source.name in held_out}
        for source in (source for source in spec.sources if source.name in held_out):
            # An automatic holdout is already as small as the run can afford.
            name, chosen = source.name, bool(source.eval_path or source.holdout)
            if chosen:
                costs = [sum(one.tokens for one in row) for row in shuffled_rows(held_out[name], spec.seed)]
                budget = max(_LOSS_SHARE * training / (evaluations + 1) / len(held_out), _LOSS_TOKENS)
                steers = source.replay and spec.mix.forgetting_budget
                if (rows := max(_affordable(costs, budget), _STEERING_ROWS if steers else _LOSS_ROWS)) < len(costs):
                    sample.loss[name] = rows
            if name not in scored:
                continue
            order = asked_rows(held_out[name], repeats.get(name, []), spec.seed)
            least = _FINAL_TOKENS_OF_CHOSEN_ROWS if chosen else _FINAL_TOKENS
            costs = [_cost(example, least_room(scored[name]) // 2) for example in order]
            rows = _affordable(costs, max(_FINAL_SHARE * training / len(scored), least))
            wanted = len(order) if spec.eval.rows == "all" else spec.eval.rows
            sample.final[name] = min(wanted or max(rows, _FINAL_ROWS), len(order))

            clean = set(held_out[name])
            costs = _costs_in_one_batch([example for example in order[: sample.final[name]] if example in clean])
            rows = _affordable(costs, max(spec.eval.share * training / evaluations / len(scored), _DURING_TOKENS))
            if spec.eval.selecting and spec.eval.selecting[0] == name:
                sample.during[name] = min(max(rows, _SELECTING_ROWS), len(costs))
            elif spec.eval.share and rows >= min(_DURING_ROWS, len(costs)):
                sample.during[name] = rows
        return sample

    def for_loss(self, held_out: HeldOut, seed: int) -> dict[str, list[Example]]:
        sampled = {name: list(examples) for name, examples in held_out.items()}
        for name, rows in self.loss.items():
            sampled[name] = [example for row in shuffled_rows(held_out[name], seed)[:rows] for example in row]
        return sampled


def shuffled_rows(examples: Sequence[Example], seed: int) -> list[list[Example]]:
    """Files are often sorted, so their first rows are no sample."""
    rows = rows_of(examples)
    # Unlike Generator, RandomState keeps its stream from one version of numpy to the next.
    return [[examples[at] for at in rows[index]] for index in np.random.RandomState(seed).permutation(len(rows))]


def asked_rows(held_out: Sequence[Example], repeats: Sequence[Example], seed: int) -> list[Example]:
    """A row in several pieces is asked by its first."""
    return [row[0] for row in shuffled_rows([*held_out, *repeats], seed)]


def least_room(metrics: Sequence[str]) -> int:
    """Tokens that an answer may take, however short the references are."""
    return max((_LEAST_ROOM.get(metric, 0) for metric in metrics), default=0)


def _lengths(example: Example) -> tuple[int, int]:
    """Of the prompt and of its answer, which is the last."""
    start, end = np.flatnonzero(np.diff(example.loss_mask, prepend=False, append=False))[-2:]
    return int(start), int(end - start)


def _cost(example: Example, least_answer: int = 0) -> int:
    prompt, answer = _lengths(example)
    return prompt + GENERATED_TOKEN * max(answer, least_answer)


def _costs_in_one_batch(examples: Sequence[Example]) -> list[int]:
    """What each adds. A batch takes a pass for each token of its longest answer, however few rows it has."""
    longest = np.maximum.accumulate([0, *(_lengths(example)[1] for example in examples)])
    return [_cost(one) + _PASS_OVER_WEIGHTS * int(more) for one, more in zip(examples, np.diff(longest), strict=True)]


def _affordable(costs: Sequence[int], budget: float) -> int:
    return int(np.searchsorted(np.cumsum(costs), budget, side="right"))


def _training_cost(plan: DataPlan) -> float:
    train, sizes = plan.spec.train, [source.train for source in plan.sources if plan.shares.get(source.name)]
    length = sum(size.tokens for size in sizes) / max(sum(size.examples for size in sizes), 1)
    step_tokens = train.batch_tokens or (train.batch_examples or 1) * length
    return FORWARD_PASSES_IN_A_STEP[plan.spec.tune.method] * plan.steps * step_tokens


def evaluations_of(spec: JobSpec, plan: DataPlan) -> int:
    """After step 0."""
    every = spec.eval.every or plan.steps
    if isinstance(every, str):
        own = sum(source.train.tokens for source in plan.sources if not spec.sources[source.index].replay)
        count = spec.train.epochs or _training_cost(plan) / FORWARD_PASSES_IN_A_STEP[spec.tune.method] / max(own, 1)
    else:
        count = plan.steps / every if isinstance(every, int) else 1 / every
    return max(1, min(math.ceil(count), plan.steps))
