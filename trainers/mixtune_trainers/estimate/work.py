"""Counts a run's FLOPs from its plan and its model's shape: matrix products and attention, less what the step skips."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn

from mixtune.runs.estimate import Work
from mixtune_data.batch import Counts, Example
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.self_replay import client_sources, settings_for
from mixtune_data.survey.sizes import forecast
from mixtune_trainers.answers.sample import GENERATED_TOKEN, Sample, evaluations_of, least_room
from mixtune_trainers.budget.probes import FORWARD_PASSES_IN_A_STEP
from mixtune_trainers.driver.defaults import with_defaults
from mixtune_trainers.self_replay.samples import GENERAL_TOKENS, TASK_TOKENS, direction_sources
from mixtune_trainers.self_replay.state import HELD_OUT, HELD_OUT_IN_FORM, SelfReplayState, long_prompt_tokens
from mixtune_trainers.sizing.sizes import text_config
from mixtune_trainers.step.structure import layers_of

_MOST_ROWS = 20_000
_UNSCORED_ROWS, _UNSCORED_ANSWER = 16, 64
_OWN_EXAMPLE = Counts(1, 32, 12)
_WRITTEN_PROMPT = Counts(1, 70, 28)
_WRITTEN_PASSAGE = 80
"""The tokens of a question, its answer as a passage, and the answer to the long prompt."""
_PROBES_SHARE = 0.15


@dataclass(frozen=True)
class _Forward:
    """The FLOPs of a forward pass."""

    token: float
    target: float
    token_pair: float

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        config, layers = text_config(model), layers_of(model)
        tables = [module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding)]
        weights = sum(_active(layer, getattr(config, "num_experts_per_tok", None)) for layer in layers or [model])
        return cls(2 * weights, 2 * max(tables, default=0), 4 * len(layers) * getattr(config, "hidden_size", 0))

    def over(self, counts: Counts, length: float = 0, shared: int = 0, packs: int = 1) -> float:
        """`shared` tokens begin every example, and each of the `packs` computes them once."""
        own = max(counts.tokens - shared * counts.examples, counts.loss_tokens)
        beginnings = shared * min(packs, counts.examples)
        pairs = (own * (shared + length) + beginnings * shared) / 2
        return (own + beginnings) * self.token + pairs * self.token_pair + counts.loss_tokens * self.target

    def answering(self, rows: int, prompt: float, answer: float) -> float:
        return rows * (prompt * self.token + GENERATED_TOKEN * answer * (self.token + self.target))


def _active(module: nn.Module, chosen: int | None) -> float:
    """The weights that one token is multiplied by."""
    own = sum(
        one.numel() * (chosen / len(one) if chosen and one.ndim == 3 and len(one) > chosen else 1)
        for one in module.parameters(recurse=False)
    )
    below = sum(_active(child, chosen) for child in module.children())
    if chosen and isinstance(module, nn.ModuleList) and len(module) > chosen:
        below *= chosen / len(module)
    return own + below


def work_of(plan: DataPlan, model: nn.Module) -> Work:
    """`model` is the skeleton."""
    held_out = {source.name: _typical(source) for source in plan.sources if source.held_out.examples}
    spec, forward = with_defaults(plan, held_out), _Forward.of(model)
    amounts, passes = forecast(spec, plan.sources).amounts, FORWARD_PASSES_IN_A_STEP[spec.tune.method]
    tokens, evaluations = sum(amounts.values(), Counts()).tokens, evaluations_of(spec, plan) + 1
    sample = Sample.of(spec, plan, held_out, {})
    training = measuring = writing = 0.0
    for source in plan.sources:
        shared, reference = source.shared_tokens, source.objective != "sft"
        training += (passes + reference) * forward.over(amounts[source.name], source.typical_length, shared, plan.steps)
        if rows := held_out.get(source.name):
            share = sample.loss.get(source.name, len(rows)) / source.held_out.examples
            one_pass = share * forward.over(source.held_out, source.typical_length, shared)
            measuring += (evaluations + reference) * one_pass
    measuring += _answers(plan, sample, held_out, forward, evaluations)
    measuring += _PROBES_SHARE * training * (spec.mix.forgetting_budget is not None)
    if replays := settings_for(spec, plan.sources, chat_model=plan.tokenizer.has_template) is not None:
        own = SelfReplayState.sized(plan.steps, tokens / plan.steps, "")
        training += passes * plan.steps * own.per_step * forward.over(_OWN_EXAMPLE)
        measuring += evaluations * HELD_OUT * forward.over(_OWN_EXAMPLE)
        writing = forward.answering(own.written, _WRITTEN_PROMPT.tokens, _WRITTEN_PROMPT.loss_tokens)
        if form := own.with_form(plan.steps, [], _long_prompt_tokens(plan)).form:
            text = form.tokens * forward.token
            training += passes * plan.steps * form.per_step * text
            measuring += evaluations * HELD_OUT_IN_FORM * text
            measuring += forward.answering(form.written, _WRITTEN_PROMPT.tokens + form.tokens, _WRITTEN_PASSAGE)
        # Finding the directions costs about as much again as the pass does.
        measuring += bool(direction_sources(plan)) * 2 * (TASK_TOKENS + GENERAL_TOKENS) * forward.token
    kept = replays and plan.system_prompt is None and not spec.model.chat_template
    base = repr((spec.model.path, spec.model.revision, spec.tune.quantize, own.written)) if kept else None
    return Work(
        training_flops=max(training, 1),
        tokens=tokens,
        measuring_flops=measuring,
        own_answers_flops=writing,
        own_answers_key=base and hashlib.sha256(base.encode()).hexdigest()[:16],
        precision=spec.compute.precision,
        workers=(spec.compute.min_workers, spec.compute.max_workers),
        max_hours=spec.compute.max_hours,
    )


def _long_prompt_tokens(plan: DataPlan) -> int:
    chats = [(one.train, one.shared_tokens) for one in client_sources(plan.spec, plan.sources) if one.chat]
    return long_prompt_tokens(
        [[(rows.tokens - rows.loss_tokens) // rows.examples - shared] for rows, shared in chats if rows.examples]
    )


def _answers(
    plan: DataPlan, sample: Sample, held_out: Mapping[str, list[Example]], forward: _Forward, evaluations: int
) -> float:
    """The base model tends to use all the room that it is given, and a tuned one to answer as the references do."""
    flops = 0.0
    unscored = [one for one in plan.sources if one.name in held_out and one.name not in sample.final]
    for source in (source for source in plan.sources if source.name in held_out):
        row = held_out[source.name][0]
        prompt, answer = max(row.tokens - row.loss_tokens - source.shared_tokens, 1), row.loss_tokens
        if rows := sample.final.get(source.name):
            room = plan.spec.eval.max_new_tokens or max(3 * answer // 2 + 8, least_room(source.metrics) // 2)
            tuned_rows = rows + sample.during.get(source.name, 0) * max(evaluations - 2, 0)
            flops += forward.answering(rows, prompt, room) + forward.answering(tuned_rows, prompt, min(answer, room))
        elif not sample.final or not plan.spec.sources[source.index].replay:
            rows = min(len(held_out[source.name]), math.ceil(_UNSCORED_ROWS / len(unscored)))
            flops += forward.answering(2 * rows, prompt, min(answer, plan.spec.eval.max_new_tokens or _UNSCORED_ANSWER))
    return flops


def _typical(source: SourcePlan) -> list[Example]:
    """Stand-ins of the mean size, for the rules that choose how many held-out rows are evaluated."""
    counts = source.held_out
    length, targets = counts.tokens // counts.examples, max(counts.loss_tokens // counts.examples, 1)
    ids, mask = np.zeros(length, np.int32), np.arange(length) >= length - targets
    return [Example(source.name, ids, mask, str(row)) for row in range(min(counts.examples, _MOST_ROWS))]
