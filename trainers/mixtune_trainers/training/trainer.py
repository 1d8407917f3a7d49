"""The training loop. Every rank runs it, and takes each decision from values that all ranks share."""

import time
from collections.abc import Iterator

from mixtune.errors import RunError
from mixtune.runs.events import EvalEvent, MixEvent
from mixtune_data.batch import BatchInfo, Counts, Example, RankBatch
from mixtune_data.mix.schedule import WeightChanges
from mixtune_data.store import load_held_out, load_plan
from mixtune_trainers.budget.probes import divide
from mixtune_trainers.budget.steering import Steering
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.link import Link
from mixtune_trainers.training import step_events
from mixtune_trainers.training.evaluation import HeldOut, row_losses, source_losses
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment, RowLosses
from mixtune_trainers.training.saver import Saver
from mixtune_trainers.training.schedule import is_due, learning_rate

_SAVE_SECONDS = 600


class Trainer:
    def __init__(self, assignment: Assignment, engine: Engine, group: Ranks, link: Link) -> None:
        self.spec = assignment.spec
        self.state = assignment.state
        self.assignment = assignment
        self.engine = engine
        self.group = group
        self.link = link
        self.saver = Saver(assignment.folder, link, group.rank)
        self.held_out, probed = divide(self.spec, load_held_out(assignment.folder))
        self.steering = Steering(self.spec, load_plan(assignment.folder), probed, self._losses) if probed else None
        self.micro_batches: list[list[Example]] = []
        self._stop_order = link.lookup("stop").future() if group.rank == 0 else None
        self._weights: dict[str, float] | None = None

    def run(self, batches: Iterator[RankBatch]) -> None:
        if self.state.step == 0:
            self._evaluate()
            self.state = self.steering.begin(self.state) if self.steering else self.state
        started = time.perf_counter()
        for batch in batches:
            epochs_before = self.state.epochs
            tallies = self._step(batch, started)
            finished = time.perf_counter()
            if self.state.is_hopeless:
                raise RunError(_bad_steps_advice(self.state.bad_steps, self.assignment.layout.precision))

            if evaluated := bool(self.state.stop_reason) or _due(self.spec.eval.every, batch.info, epochs_before):
                self._evaluate()
            probed = self._steer(batch.info, evaluated=evaluated)
            stop = bool(self.state.stop_reason) or tallies[0].stop
            best = self.spec.eval.select == "best" and self.state.is_best
            every = self.spec.checkpoints.every
            scheduled = _due(every, batch.info, epochs_before) if every else evaluated or tallies[0].overdue
            if saving := stop or best or scheduled or self.state.standing:
                self.saver.save(self.engine, self.state, behind=self.assignment.layout.checkpoint_copy)
            if stop:
                break
            self.saver.check()
            started = time.perf_counter() if evaluated or probed or saving else finished
        self.saver.finish()

    def _step(self, batch: RankBatch, started: float) -> list[step_events.RankTally]:
        info, self.micro_batches = batch.info, batch.micro_batches
        arrived = time.perf_counter()
        rate = learning_rate(self.spec, info.step, info.progress_before, info.progress, self.assignment.total_steps)
        rate *= self.state.rate_factor
        result = self.engine.train_step(info.step, batch.micro_batches, info.total.loss_tokens, rate)
        computed = time.perf_counter()

        examples = [example for micro_batch in batch.micro_batches for example in micro_batch]
        skipped = result.skipped is not None
        mine = step_events.RankTally(
            data_rank=self.engine.data_rank,
            losses=step_events.sum_by_source(examples, result.example_losses),
            bad_rows=step_events.non_finite_rows(examples, result.example_losses),
            rows=[example.origin for example in examples] if skipped else [],
            data_seconds=arrived - started,
            peak_memory_bytes=self.engine.peak_memory_bytes(),
            stop=self._stop_order is not None and self._stop_order.done(),
            overdue=time.monotonic() - self.saver.last_save > _SAVE_SECONDS,
        )
        tallies = self.group.gather(mine)
        event = step_events.step_event(info, tallies, rate, result.grad_norm, time.perf_counter() - started)
        self.state = self.state.after_step(self.spec, info, event.seconds, event.peak_memory_bytes, skipped=skipped)

        if info.step == 1 or (self._weights not in (None, info.weights) and not self.steering):
            reason = "The weights at the start." if info.step == 1 else "The next entry of mix.schedule begins."
            self._report(MixEvent(step=info.step, weights=info.weights, reason=reason))
        self._weights = info.weights
        self._report(event.model_copy(update={"skipped": skipped, "compute_seconds": computed - arrived}))
        if skipped:
            self._report(step_events.skip_notice(info.step, tallies))
        return tallies

    def _evaluate(self) -> None:
        if not self.held_out:
            return
        losses = self._losses(self.held_out)
        results = source_losses(self.held_out, losses)
        self.state = self.state.after_evaluation(self.spec, results)
        self._report(RowLosses(self.state.step, losses))
        self._report(EvalEvent(step=self.state.step, sources=results))

    def _steer(self, info: BatchInfo, *, evaluated: bool) -> bool:
        """Whether the forgetting budget took a decision."""
        if self.steering is None:
            return False
        self.state, decision = self.steering.after_step(self.state, info, evaluated=evaluated)
        if decision:
            self._report(decision)
        return decision is not None

    def _losses(self, examples: HeldOut) -> dict[str, list[float]]:
        self.micro_batches = []
        return row_losses(examples, self.engine, self.group, self.link, self.assignment.layout.micro_batch_tokens)

    def _report(self, report: object) -> None:
        if self.group.rank == 0:
            self.link.post(report)

    def weight_changes(self) -> WeightChanges:
        """The weights that the forgetting budget has decided so far."""
        return self.state.weight_changes

    def shrinkable_tokens(self) -> int | None:
        """The size of the current step's largest micro-batch, 0 if that is one example, `None` outside a step."""
        if not self.micro_batches:
            return None
        return max((Counts.of(batch).tokens for batch in self.micro_batches if len(batch) > 1), default=0)


def _due(every: int | float | str | None, info: BatchInfo, epochs_before: float) -> bool:
    progress, epochs = (info.progress_before, info.progress), (epochs_before, info.epochs)
    return every is not None and is_due(every, info.step, progress, epochs)


def _bad_steps_advice(count: int, precision: str) -> str:
    wider = " or set compute.precision to bf16 or fp32," if precision == "fp16" else ""
    return (
        f"The loss or a gradient was not finite in {count} step{'s' * (count > 1)} in a row. "
        f"Lower train.learning_rate,{wider} or look at the rows that the notices name."
    )
