"""The training loop. Every rank runs it, and takes each decision from values that all ranks share.

It needs an initialised torch.distributed group, and nothing of Ray.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from mixtune.errors import RunError
from mixtune.runs.checkpoints import read_manifest
from mixtune.runs.events import EvalEvent, MixEvent, NoticeEvent
from mixtune.runs.summary import ScaledBack
from mixtune_data.balance import balance
from mixtune_data.batch import BatchInfo, RankBatch
from mixtune_data.batches import local_batches
from mixtune_data.mix.schedule import WeightChanges
from mixtune_data.self_replay import settings_for
from mixtune_data.store import load_held_out, load_plan, load_repeats
from mixtune_trainers.answers.sample import Sample
from mixtune_trainers.budget.probes import divide
from mixtune_trainers.budget.steering import Steering
from mixtune_trainers.engine.engine import Engine, Loss
from mixtune_trainers.objectives.choice import objectives_of
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.self_replay.loss import OwnAnswers, WithFirstTokens, WithOwnAnswers
from mixtune_trainers.self_replay.replay import SelfReplay
from mixtune_trainers.training import step_events
from mixtune_trainers.training.answering import Answering
from mixtune_trainers.training.base_results import BaseResults
from mixtune_trainers.training.deadline import Deadline
from mixtune_trainers.training.evaluation import Evaluator
from mixtune_trainers.training.generator import GenerationError, Generator, StopRequested
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.loss import StepLoss
from mixtune_trainers.training.messages import Assignment, Evaluated, Pulse
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.saver import Saver
from mixtune_trainers.training.scale_back import largest_share
from mixtune_trainers.training.schedule import is_due, learning_rate
from mixtune_trainers.training.scoring import Scorer, flat
from mixtune_trainers.training.selection import candidates, saved_states
from mixtune_trainers.training.state import judged_sources
from mixtune_trainers.training.stored_reference import score_ahead

Feed = Callable[[int, Callable[[], WeightChanges]], Iterator[RankBatch]]
"""A data rank's part of each batch, given the weights that the forgetting budget has decided so far."""

_SAVE_SECONDS = 600


class Trainer:
    def __init__(self, assignment: Assignment, messenger: Messenger) -> None:
        self.assignment = assignment
        self.messenger = messenger
        self.spec, self.layout, self.state = assignment.spec, assignment.layout, assignment.state
        self.ranks = Ranks()
        messenger.enter(RunPhase.LOADING)
        self.engine = Engine(self.spec, self.layout)
        self.plan = load_plan(assignment.folder)
        self.objectives = objectives_of(self.plan)
        self.scorer = Scorer(self.engine, self.ranks, self.layout, lambda: messenger.report(Pulse()))
        self.evaluator = Evaluator(self.objectives, self.scorer)
        rows = load_held_out(assignment.folder), load_repeats(assignment.folder)
        if self.state.step == 0:
            fixed = {"reference": self.layout.reference, "sample": Sample.of(self.spec, self.plan, *rows)}
            self.state = self.state.model_copy(update=fixed)
        generator, sample = Generator(self.engine, self.ranks, self.layout, messenger), self.state.sample
        self.base_results = BaseResults(assignment, self.scorer, self.ranks)
        self.answering = Answering(
            assignment, self.plan, rows, sample, generator, self.scorer, self.ranks, messenger, self.base_results
        )
        self.held_out, probed = divide(self.spec, sample.for_loss(rows[0], self.spec.seed))
        self.steering = Steering(self.spec, self.plan, probed, self.evaluator.values) if probed else None
        settings = settings_for(self.spec, self.plan.sources, chat_model=self.plan.tokenizer.has_template)
        parts = (assignment, self.plan, self.scorer, generator, messenger, self.ranks)
        self.self_replay = settings and SelfReplay(settings, *parts)
        self.deadline = Deadline(assignment.deadline, self.ranks)
        self.saver = Saver(assignment.folder, messenger)
        self._saved = saved_states(assignment.folder)
        self._scales_back = assignment.answer_step is not None and self._saved[assignment.answer_step].is_outside
        self._weights: dict[str, float] | None = None

    def run(self, feed: Feed | None = None) -> None:
        """Without a `feed`, each rank makes the batches itself."""
        with suppress(StopRequested):
            self._begin()
            if (step := self.assignment.answer_step) is not None:
                self._answer(self._scale_back(step) if self._scales_back else step)
                return
            self._train(feed)
            if self.state.stop_reason:
                self._answer_with_best()

    def _train(self, feed: Feed | None) -> None:
        started = time.perf_counter()
        for batch in (feed or self._own_batches)(self.engine.data_rank, lambda: self.state.weight_changes):
            epochs_before = self.state.epochs
            tallies = self._step(batch, started)
            finished = time.perf_counter()
            if self.state.is_hopeless:
                raise RunError(step_events.bad_steps_advice(self.state.bad_steps, self.layout.precision))

            self.state = self.deadline.applied(self.state)
            if evaluated := bool(self.state.stop_reason) or _due(self.spec.eval.every, batch.info, epochs_before):
                self._evaluate()
            probed = self._steer(batch.info, evaluated=evaluated)
            if evaluated and self.self_replay:
                self.state = self.state.held_to(self.self_replay.settings.max_drift, self.spec.eval.select)
            stop = bool(self.state.stop_reason) or tallies[0].stop
            best = self.spec.eval.select != "last" and self.state.is_best
            every = self.spec.checkpoints.every
            scheduled = _due(every, batch.info, epochs_before) if every else evaluated or tallies[0].overdue
            if saving := stop or best or scheduled or self.state.standing:
                self.saver.save(self.engine, self.state, behind=self.layout.checkpoint_copy)
                self._saved[self.state.step] = self.state
            if stop:
                break
            self.saver.check()
            started = time.perf_counter() if evaluated or probed or saving else finished
        self.saver.finish()

    def _begin(self) -> None:
        for message in self.engine.step.notices:
            self.messenger.report(NoticeEvent(level="info", message=message))
        if self.state.step:
            self.messenger.enter(RunPhase.RESTORING)
            if not all(self.ranks.gather(self.assignment.folder.answers(0).exists())):
                self.answering.answer_all(0)  # The model is still the base.
            restored = self._scales_back or self._restore(self.assignment.answer_step or self.state.step)
            assert restored, "the driver has checked this checkpoint"
        if self.layout.reference == "stored":
            self.messenger.enter(RunPhase.SCORING)
            score_ahead(self.assignment, self.plan, self.scorer, self.ranks)
        if self.self_replay and self.state.step == 0:
            self.state = self.state.model_copy(update={"self_replay": self.self_replay.begin()})
            if self.state.self_replay:
                self.self_replay.start_adapters(self.engine)
        elif self.self_replay and self.state.self_replay:
            self.self_replay.load(self.state.self_replay)
        self.self_replay = self.self_replay if self.state.self_replay else None
        self.messenger.enter(RunPhase.FIRST_STEP)
        self.ranks.gather(None)
        if self.state.step == 0:
            with self.deadline.keeping_time_for():
                self._evaluate()
                self.answering.answer_all(0)
            self.state = self.steering.begin(self.state) if self.steering else self.state

    def _restore(self, step: int, share: float = 1) -> bool:
        checkpoint = self.assignment.folder.checkpoint(step)
        manifest = read_manifest(checkpoint)
        if not all(self.ranks.gather(manifest is not None)) or manifest is None:
            return False
        with self.messenger.metered():
            self.engine.restore(checkpoint, manifest, share)
        return True

    def _answer_with_best(self) -> None:
        """While the model is still loaded. For another step, or to scale one back, the driver starts new workers."""
        step = candidates(self._saved, self.spec.eval.select)[0]
        if not self._saved[step].is_outside and (step == self.state.step or self._restore(step)):
            self._answer(step)

    def _scale_back(self, step: int) -> int:
        """Returns the step to deliver. A model that was scaled back is stored as one more step after the last."""
        message = f"No checkpoint is inside the limits on forgetting, so the change of step {step} is scaled back."
        self.messenger.report(NoticeEvent(level="info", message=message))
        closest = self._saved[step]
        if (share := largest_share(lambda part: self._restore(step, part), self._is_inside)) is None:
            self._restore(step)
            return step
        scaled = ScaledBack(step=step, share=share, loss=closest.loss)
        self.state = closest.model_copy(update={"step": self.state.step + 1, "scaled_back": scaled})
        self._evaluate()
        self.state = self.state.model_copy(update={"standing": (0.0, self.state.score or 0.0), "excess_drift": 0})
        self.saver.save(self.engine, self.state, behind=False)
        return self.state.step

    def _is_inside(self) -> bool:
        if self.self_replay and not self.self_replay.holds():
            return False
        return self.steering is None or self.steering.holds(self.state)

    def _answer(self, step: int) -> None:
        if self.self_replay:
            with suppress(GenerationError):  # The report does without, and the other answers name the cause.
                self.self_replay.store_changes(step)
        self.answering.answer_all(step)

    def _step(self, batch: RankBatch, started: float) -> list[step_events.RankTally]:
        info, arrived = batch.info, time.perf_counter()
        rate = learning_rate(self.spec, info.step, info.progress_before, info.progress, self.assignment.total_steps)
        rate *= self.state.rate_factor
        own = self._own_answers(info.step)
        shares = balance(list(own), self.layout.data_ranks, self.layout.micro_batch_tokens)
        micro_batches = self.scorer.regrouped(batch.micro_batches, shares[self.engine.data_rank])
        self.messenger.micro_batches = micro_batches
        of_mix = [[example for example in examples if example not in own] for examples in micro_batches]
        loss = StepLoss(self.objectives, info.sources, of_mix, self.scorer)
        result = self.engine.train_step(info.step, micro_batches, self._with_own_answers(loss, own, info), rate)
        self.messenger.micro_batches = []
        computed = time.perf_counter()

        mine = step_events.RankTally.of(
            loss.measured(dict(zip(flat(micro_batches), result.log_probs, strict=True))),
            skipped=result.skipped,
            data_rank=self.engine.data_rank,
            data_seconds=arrived - started,
            peak_memory_bytes=max(self.engine.peak_memory_bytes(), self.state.peak_memory_bytes),
            stop=self.ranks.rank == 0 and self.messenger.channel.stop_requested(),
            overdue=time.monotonic() - self.saver.last_save > _SAVE_SECONDS,
        )
        tallies = self.ranks.gather(mine)
        seconds = time.perf_counter() - started
        event = step_events.step_event(info, self.objectives, tallies, rate, self.spec.learning_rate, result, seconds)
        self.state = self.state.after_step(self.spec, info, event)

        if info.step == 1 or (self._weights not in (None, info.weights) and not self.steering):
            reason = "The weights at the start." if info.step == 1 else "The next entry of mix.schedule begins."
            self.messenger.report(MixEvent(step=info.step, weights=info.weights, reason=reason))
        self._weights = info.weights
        self.messenger.report(event.model_copy(update={"compute_seconds": computed - arrived}))
        if result.skipped:
            self.messenger.report(step_events.skip_notice(info.step, tallies))
        return tallies

    def _own_answers(self, step: int) -> OwnAnswers:
        state = self.state.self_replay
        return self.self_replay.examples(state, step) if self.self_replay and state else {}

    def _with_own_answers(self, loss: StepLoss, own: OwnAnswers, info: BatchInfo) -> Loss:
        if not (self.self_replay and (state := self.state.self_replay)):
            return loss
        mix = WithFirstTokens(loss, self.self_replay.deciding, sum(counts.examples for counts in info.sources.values()))
        return WithOwnAnswers(mix, own, self.self_replay.weight(state))

    def _evaluate(self) -> None:
        if self.self_replay and self.state.self_replay:
            self.state = self.state.model_copy(
                update={"self_replay": self.self_replay.measured(self.state.self_replay)}
            )
        elif not self.held_out:
            return
        values = self.evaluator.values(self.held_out, None if self.state.step else self.base_results)
        results = self.evaluator.results(self.held_out, values)
        results = {name: self.answering.with_metrics(self.state.step, name, own) for name, own in results.items()}
        self.state = self.state.after_evaluation(self.spec, results)
        if self.self_replay and self.spec.eval.select == "best":
            judged = [row["loss"] for name in judged_sources(self.spec) for row in values.get(name, ())]
            self.state = self.state.beside_best(judged)
        self.messenger.report(Evaluated(self.state.step, values))
        drift = self.state.self_replay.drift if self.state.self_replay else None
        self.messenger.report(EvalEvent(step=self.state.step, sources=results, drift=drift))

    def _steer(self, info: BatchInfo, *, evaluated: bool) -> bool:
        """Whether the forgetting budget took a decision."""
        if self.steering is None:
            return False
        self.state, decision = self.steering.after_step(self.state, info, evaluated=evaluated)
        if decision:
            self.messenger.report(decision)
        return decision is not None

    def _own_batches(self, data_rank: int, changes: Callable[[], WeightChanges]) -> Iterator[RankBatch]:
        for batch in local_batches(self.plan, self.assignment.folder, self.state.position, changes):
            shares = balance(batch.examples, self.layout.data_ranks, self.layout.micro_batch_tokens)
            yield RankBatch(batch.info, shares[data_rank])


def _due(every: int | float | str | None, info: BatchInfo, epochs_before: float) -> bool:
    progress, epochs = (info.progress_before, info.progress), (epochs_before, info.epochs)
    return every is not None and is_due(every, info.step, progress, epochs)
