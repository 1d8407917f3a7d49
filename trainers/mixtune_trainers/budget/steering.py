"""The budget inside the training loop. Every rank sees the same losses, and so takes the same decisions."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from mixtune.errors import RunError
from mixtune.runs.events import MixEvent, Rise
from mixtune.spec import JobSpec
from mixtune_data.batch import BatchInfo, Example
from mixtune_data.mix.schedule import WEIGHT_DELAY_STEPS, phases
from mixtune_data.plan import DataPlan
from mixtune_trainers.budget import controller, probes
from mixtune_trainers.budget.controller import Clock, Controls, Mix
from mixtune_trainers.budget.state import BudgetState
from mixtune_trainers.training.schedule import learning_rate
from mixtune_trainers.training.state import TrainerState

Examples = Mapping[str, Sequence[Example]]
Measure = Callable[[Examples], dict[str, list[dict[str, float]]]]

_SCHEDULE_POINTS = 32


class Steering:
    def __init__(self, spec: JobSpec, plan: DataPlan, examples: Examples, measure: Measure) -> None:
        assert spec.mix.forgetting_budget is not None
        self._spec, self._budget, self._total_steps = spec, spec.mix.forgetting_budget, plan.steps
        self._examples, self._measure = examples, measure
        weights = phases(spec, plan.sizes)[0].weights
        self._mix = Mix(
            own={source.name: weights[source.name] for source in spec.sources if not source.replay},
            replay={name: weights[name] for name in examples if weights[name]},
        )
        self._watched = {name: 0.0 for name in examples if not weights[name]}

    def begin(self, state: TrainerState) -> TrainerState:
        losses = self._losses(self._examples)
        for name, values in losses.items():
            if not all(map(math.isfinite, values)):
                raise RunError(f"The base model's loss on {name} is not finite, so no budget can be measured from it.")
        budget = BudgetState(base_losses=losses, controls=Controls.starting(self._mix))
        return state.model_copy(update={"budget": budget})

    def after_step(
        self, state: TrainerState, info: BatchInfo, *, evaluated: bool
    ) -> tuple[TrainerState, MixEvent | None]:
        """Probes and decides if that is due. An evaluated step may be delivered, so it is measured on all the rows."""
        assert state.budget
        exposure = self._height(info.step, info.progress_before, info.progress) ** 2 / self._total_steps
        budget = state.budget.model_copy(update={"past": state.budget.past + exposure})
        due = state.step >= budget.next_probe and not state.stop_reason
        if not (due or evaluated):
            return state.model_copy(update={"budget": budget}), None
        tokens = probes.probe_tokens(self._total_steps, state.tokens / state.step, self._spec.tune.method)
        rises = self._rises(budget, math.inf if evaluated else tokens / len(self._examples))
        budget, event = self._decided(budget, rises, info) if due else (budget, None)
        standing = self._standing(state, rises) if evaluated else None
        return state.model_copy(update={"budget": budget, "standing": standing}), event

    def holds(self, state: TrainerState) -> bool:
        """With room for the noise, since other rows than these will judge."""
        assert state.budget
        return all(one.rise + 2 * one.noise <= self._budget for one in self._rises(state.budget, math.inf).values())

    def _losses(self, examples: Examples) -> dict[str, list[float]]:
        return {name: [one["loss"] for one in values] for name, values in self._measure(examples).items()}

    def _height(self, step: int, progress_before: float, progress: float) -> float:
        """The scheduled learning rate as a part of its peak."""
        return learning_rate(self._spec, step, progress_before, progress, self._total_steps) / self._spec.learning_rate

    def _exposure_ahead(self, info: BatchInfo) -> float:
        """The steps that are left are counted at the pace so far, since more replay makes an epoch longer."""
        left = 1 - info.progress
        steps = left * (info.step / info.progress if info.progress else self._total_steps)
        parts = [(index + 0.5) / _SCHEDULE_POINTS for index in range(_SCHEDULE_POINTS)]
        points = [(info.step + math.ceil(part * steps), info.progress + part * left) for part in parts]
        return fmean(self._height(step, at, at) ** 2 for step, at in points) * steps / self._total_steps

    def _rises(self, budget: BudgetState, tokens: float) -> dict[str, Rise]:
        rows = {name: probes.window(own, budget.next_rows.get(name, 0), tokens) for name, own in self._examples.items()}
        losses = self._losses({name: [self._examples[name][i] for row in rows[name] for i in row] for name in rows})
        rises = {}
        for name in rows:
            now = iter(losses[name])
            before = [sum(budget.base_losses[name][index] for index in row) for row in rows[name]]
            rises[name] = probes.rise_of(before, [sum(next(now) for _ in row) for row in rows[name]])
        return rises

    def _standing(self, state: TrainerState, rises: Mapping[str, Rise]) -> tuple[float, float] | None:
        overrun = max(0.0, *(measured.rise - self._budget for measured in rises.values()))
        return state.standing_at(overrun, self._spec.eval.select)

    def _decided(self, budget: BudgetState, rises: dict[str, Rise], info: BatchInfo) -> tuple[BudgetState, MixEvent]:
        step, warmup = info.step, self._spec.train.warmup
        warming = (step if isinstance(warmup, int) else info.progress) <= warmup
        clock = Clock(budget.past, self._exposure_ahead(info), warming, controller.grace_left(step, info.progress))
        controls = controller.decide(budget.controls, rises, self._mix, self._budget, clock)
        weights = controls.weights(self._mix) | self._watched
        in_force = [change for change in budget.weight_changes if change[0] <= step][-1:]
        to_come = [change for change in budget.weight_changes if change[0] > step]
        decided = BudgetState(
            base_losses=budget.base_losses,
            controls=controls,
            weight_changes=[*in_force, *to_come, (step + WEIGHT_DELAY_STEPS, weights)],
            past=budget.past,
            next_probe=probes.next_probe(step, self._total_steps),
            next_rows={name: budget.next_rows.get(name, 0) + rise.rows for name, rise in rises.items()},
        )
        event = MixEvent(
            step=step + WEIGHT_DELAY_STEPS,
            weights=weights,
            reason=self._reason(budget.controls, controls, rises, step),
            measured_step=step,
            rises=rises,
            learning_rate_factor=controls.factor,
        )
        return decided, event

    def _reason(self, old: Controls, new: Controls, rises: Mapping[str, Rise], step: int) -> str:
        name = max(rises, key=lambda source: new.trends[source].rise)
        seen = f"{rises[name].rise:+.2%} (noise {rises[name].noise:.2%})" if rises[name].rows else "not finite"
        moves = [f"the learning rate {_verb(old.factor, new.factor)} {new.factor:.0%} of its schedule"]
        if new.odds:
            moves.append(f"replay {_verb(old.replay_share, new.replay_share)} {new.replay_share:.1%}")
        return (
            f"After step {step} loss on {name} is {seen}, with {100 * self._budget:g}% allowed: {' and '.join(moves)}."
        )


def _verb(before: float, after: float) -> str:
    return "stays at" if math.isclose(before, after, abs_tol=5e-4) else "rises to" if after > before else "falls to"
