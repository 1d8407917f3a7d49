"""A run from its checks to its model: claim the folder, prepare the data, train in attempts, and deliver.

However it ends, it leaves a true last event and summary. Ray and torch are imported late: a wrong command then fails
sooner, and Ray reads its settings as it is imported.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mixtune.cluster.connection import RayConnection
from mixtune.errors import RunError, UserError
from mixtune.imports import heavy_imports
from mixtune.runs import written
from mixtune.runs.claim import claimed
from mixtune.runs.event_log import EventLog, read_events
from mixtune.runs.events import Event, StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune.spec import ComputeSpec, JobSpec
from mixtune_data.prepare import DataPlan, load_held_out, prepare
from mixtune_data.self_replay import own_prompts
from mixtune_data.sharing import shared_plan
from mixtune_data.store import load_plan, save_plan
from mixtune_trainers.compare.benchmarks import check_benchmarks
from mixtune_trainers.driver import clock, time_limit
from mixtune_trainers.driver.attempt import Attempt, Outcome
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.code import factory_sources
from mixtune_trainers.driver.defaults import with_defaults, with_layout
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.driver.launcher import Launcher
from mixtune_trainers.driver.metric_checks import check_judge, metric_code
from mixtune_trainers.driver.restarts import Restarts
from mixtune_trainers.driver.resume import write_origin
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.driver.start import Resume, Start, check_folder, decide
from mixtune_trainers.driver.summarise import ending_of, summarise
from mixtune_trainers.driver.watchdog import Watchdog
from mixtune_trainers.driver.working_dir import check_places, staged
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.sizing.layout import Devices, Layout
from mixtune_trainers.sizing.reference import reference_for
from mixtune_trainers.synthesis.synthesize import Synthesizer
from mixtune_trainers.trackers.feed import Trackers, require_installed
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.state import TrainerState, limits_of

if TYPE_CHECKING:
    from torch import nn

Connect = Callable[[], Launcher]


@dataclass(frozen=True)
class Watchers:
    show: Callable[[Event], None]
    """Gets each event as it happens."""
    stored: Callable[[Sequence[Event]], None]
    """Gets events once they are in the run folder."""
    activity: Callable[[str], None]
    """Gets passing news that is no event."""
    say: Callable[[str], None]
    """Gets what must be said before the folder is ours to write in."""


@contextmanager
def on_ray(compute: ComputeSpec) -> Iterator[Connect]:
    """An embedded Ray starts at once, in the background."""
    with RayConnection(compute.max_workers) as connection:

        def connect() -> Launcher:
            with heavy_imports():
                from mixtune_trainers.driver.ray_train import RayLauncher
            connection.connect()
            return RayLauncher(compute)

        yield connect


def train(
    given: JobSpec,
    folder: RunFolder,
    resume: Resume,
    watchers: Watchers,
    signals: Signals,
    cluster: Callable[[ComputeSpec], AbstractContextManager[Connect]] = on_ray,
) -> Summary:
    """Runs the job to its end. A signal ends it with `KeyboardInterrupt`, after saving."""
    if given.sweep:
        raise UserError(
            "A sweep needs a service: start one with `mixtune serve`, and use `mixtune submit`. "
            "To train one run, add --set sweep=null.",
            "sweep",
        )
    with Watchdog(lambda news: watchers.say(news.capitalize())) as watchdog:
        require_installed(given.trackers)
        check_places(given, folder)
        check_folder(folder, resume)
        with cluster(given.compute) as connect, claimed(folder, watchers.say, _leave_at_once):
            start = decide(given, folder)
            trackers = Trackers(start.spec.trackers, folder, new=start.new)
            if start.finished:
                watchers.say("This run has already finished. Nothing was changed.")
                with trackers:  # They are sent what they lack.
                    return start.finished
            if not folder.origin_file.exists():
                write_origin(folder, start.origin)
            if (spec := staged(start.spec, folder, new=start.new)) is not start.spec:
                start = replace(start, spec=spec, plan=None)

            def stored(events: Sequence[Event]) -> None:
                watchers.stored(events)
                trackers.send(events)

            with trackers, EventLog(folder, stored) as log:
                journal = Journal(log, watchers.show, trackers.warnings, () if start.new else read_events(folder))
                watchdog.on_alive = journal.still
                return Run(start, folder, journal, signals, watchdog).execute(connect, watchers.activity)


def _leave_at_once() -> None:
    print("Error: Another driver took over the run folder while this one was stalled.", file=sys.stderr, flush=True)
    os._exit(1)


class Run:
    def __init__(self, start: Start, folder: RunFolder, journal: Journal, signals: Signals, watchdog: Watchdog) -> None:
        self._start = start
        self._spec = start.spec
        self._folder = folder
        self._journal = journal
        self._signals = signals
        self._watchdog = watchdog
        self._checkpointer = Checkpointer(folder, start.spec.checkpoints.keep, journal.warn)
        self._parameters = (0, 0)
        self._code: dict[str, bytes] = {}
        self._trained_on: tuple[Devices, Layout] | None = None
        self._begun = False
        """Whether the folder's `spec.json` is this command's, and so its `summary.json` is ours to write."""

    def execute(self, connect: Connect, on_progress: Callable[[str], None]) -> Summary:
        try:
            summary = self._execute(connect, on_progress)
        except (Exception, KeyboardInterrupt) as error:
            with suppress(OSError):
                ending = ending_of(self._watchdog.explain(error))
                self._close(self._summary(ending), user_error=isinstance(error, UserError))
            raise
        self._close(summary, user_error=False)
        return summary

    def _execute(self, connect: Connect, on_progress: Callable[[str], None]) -> Summary:
        self._journal.emit(StatusEvent(status="preparing", reason=clock.FIRST_WORDS))
        self._watchdog.enter(RunPhase.CONNECTING)
        with heavy_imports():
            from mixtune_trainers.driver.deliver import deliver
            from mixtune_trainers.driver.speed import recorded_speed
            from mixtune_trainers.export.export import check_export
            from mixtune_trainers.export.hub import check_push
            from mixtune_trainers.models.build import count_parameters, skeleton
        launcher = connect()
        self._signals.install()
        self._watchdog.enter(RunPhase.CHECKING)
        model = skeleton(self._spec.model, self._spec.tune)
        self._parameters = count_parameters(model)
        check_export(self._spec)
        check_push(self._spec, self._journal.warn)
        self._code = factory_sources(self._spec.model.factory) | metric_code(self._spec)
        if self._start.new:
            check_judge(self._spec)
            check_benchmarks(self._spec)
        with launcher.serving(self._folder, self._journal.warn):
            plan = self._prepare(launcher, model, on_progress)
            self._train(plan, launcher, model)
            self._complete_answers(plan, launcher, model)
        self._watchdog.enter(RunPhase.EXPORTING)
        selected, latest = self._checkpointer.selected(self._spec.eval.select), self._checkpointer.latest
        summary = self._summary(Summary(status="succeeded", stop_reason=latest.stop_reason or ""), selected)
        if warning := time_limit.cut_short(summary):
            self._journal.warn(warning)
        summary = deliver(self._spec, self._folder, self._journal, summary, selected, self._watchdog.feed)
        speed = self._trained_on and recorded_speed(self._folder, plan, model, *self._trained_on)
        return summary.model_copy(update={"speed": speed})

    def _prepare(self, launcher: Launcher, model: "nn.Module", on_progress: Callable[[str], None]) -> DataPlan:
        from mixtune_trainers.sizing.choose import SURELY_SHORT, longest_example

        def progressed(news: str) -> None:
            self._watchdog.hear(RunPhase.AWAITING_ROWS if news.startswith("Waiting") else RunPhase.READING, news)
            on_progress(news)

        @functools.lru_cache(maxsize=1)  # The same news again makes no event.
        def writing(news: str) -> None:
            self._watchdog.hear(RunPhase.SYNTHESIZING, news)
            self._journal.emit(StatusEvent(status="preparing", reason=f"{news[0].lower()}{news[1:]}."))

        def longest_fit(spec: JobSpec, tokens: int) -> int:
            if tokens <= SURELY_SHORT:
                return tokens
            workers = spec.compute.min_workers
            devices = self._devices(launcher, workers)[1]
            self._watchdog.enter(RunPhase.READING)
            return longest_example(spec, devices, workers, tokens, model)

        self._watchdog.enter(RunPhase.READING)
        if self._start.new:
            written.forget_start(self._folder)
        synthesize = Synthesizer(self._spec, self._folder, writing, on_ray=launcher.stream is None)
        if (plan := shared_plan(self._spec, self._folder) if self._start.new else self._start.plan) is None:
            plan = prepare(
                self._spec, self._folder, progressed, launcher.stream, longest_fit=longest_fit, synthesize=synthesize
            )
        elif plan != load_plan(self._folder):
            save_plan(plan, self._folder)
        for problem in plan.problems:
            self._journal.warn(str(problem))
        self._spec = with_defaults(plan, [name for name, examples in load_held_out(self._folder).items() if examples])
        written.forget_ending(self._folder)
        write_origin(self._folder, self._start.origin)
        self._folder.write_spec(self._spec)
        self._begun = True
        return plan

    def _train(self, plan: DataPlan, launcher: Launcher, model: "nn.Module") -> None:
        restarts, state = Restarts(), self._resume_point()
        goes_on = time_limit.has_more_time(state, time_limit.deadline(self._spec, self._folder, self._journal))
        first_step = state.step

        def is_over() -> bool:
            reopened = goes_on and state.step == first_step
            return bool(state.stop_reason) and state.limits == limits_of(self._spec) and not reopened

        while not is_over():
            outcome, layout = self._attempt(plan, launcher, model, restarts)
            began, state = state.step, self._resume_point()
            if not self._signals.received and not is_over():
                restarts = self._restart(restarts, outcome, layout, progressed=state.step > began)

    def _complete_answers(self, plan: DataPlan, launcher: Launcher, model: "nn.Module") -> None:
        """The workers that trained give them too, unless they were stopped or lost first, or left it to scale back."""

        def unanswered() -> int | None:
            step = self._checkpointer.selected(self._spec.eval.select).step
            return None if self._folder.answers(step).exists() else step

        restarts = Restarts()
        while step := unanswered():
            try:
                outcome, layout = self._attempt(plan, launcher, model, restarts, answer_step=step)
                if not self._signals.received and unanswered():
                    restarts = self._restart(restarts, outcome, layout, progressed=False)
            except (RunError, UserError) as error:
                self._journal.warn(f"The model is delivered without answers and metrics of them. {error}")
                return

    def _attempt(
        self, plan: DataPlan, launcher: Launcher, model: "nn.Module", restarts: Restarts, answer_step: int | None = None
    ) -> tuple[Outcome, Layout]:
        if self._signals.received:
            raise KeyboardInterrupt
        state, fingerprint = self._checkpointer.latest, self._start.origin.model_fingerprint
        layout = restarts.capped(self._layout(plan, launcher, model, state))
        self._journal.emit(StatusEvent(status="starting", reason=f"{layout.describe()}.", workers=layout.workers))
        self._folder.write_spec(with_layout(self._spec, layout))
        job = Assignment(self._spec, self._folder, layout, plan.steps, state, self._code, fingerprint, answer_step)
        job = replace(
            job,
            own_prompts=own_prompts(self._spec),
            deadline=time_limit.deadline(self._spec, self._folder, self._journal),
        )
        attempt = Attempt(job, self._checkpointer, self._journal, self._signals, self._watchdog)
        self._watchdog.enter(RunPhase.LAUNCHING)
        return attempt.follow(launcher.launch(job, plan)), layout

    def _resume_point(self) -> TrainerState:
        self._watchdog.enter(RunPhase.VERIFYING)
        return self._checkpointer.resume_point()

    def _layout(self, plan: DataPlan, launcher: Launcher, model: "nn.Module", state: TrainerState) -> Layout:
        from mixtune_trainers.sizing.choose import choose_layout

        workers, devices = self._devices(launcher)
        reference = state.reference if state.step else reference_for(plan)
        sizing = choose_layout(
            self._spec,
            devices,
            workers,
            longest=plan.longest,
            model=model,
            reference=reference,
            begin_alike=plan.begin_alike,
        )
        self._trained_on = devices, sizing.layout
        return sizing.layout

    def _devices(self, launcher: Launcher, count: int | None = None) -> tuple[int, Devices]:
        """How many workers are free, once enough are, and what they or `count` of them would run on."""
        self._watchdog.enter(RunPhase.QUEUEING)
        workers = launcher.wait(lambda reason: self._journal.emit(StatusEvent(status="waiting", reason=reason)))
        self._watchdog.enter(RunPhase.SIZING)
        return workers, launcher.devices(count or workers)

    def _restart(self, restarts: Restarts, outcome: Outcome, layout: Layout, *, progressed: bool) -> Restarts:
        failure = outcome.failure
        if failure is None:
            if outcome.interruption is None:
                raise RunError("The workers ended before the run did, and gave no reason.")
            self._journal.emit(StatusEvent(status="restarting", reason=outcome.interruption))
            return replace(restarts, in_a_row=0)
        try:
            restarts = restarts.after(failure, self._spec, layout, progressed=progressed)
        except RunError:
            print(failure.details, end="", file=sys.stderr)
            raise
        self._journal.emit(StatusEvent(status="restarting", reason=failure.message))
        return restarts

    def _summary(self, ending: Summary, selected: TrainerState | None = None) -> Summary:
        return summarise(ending, self._checkpointer.latest, selected, self._parameters)

    def _close(self, summary: Summary, *, user_error: bool) -> None:
        """The summary comes first, so that whoever sees the last event can read it."""
        with self._signals.deferred():
            if self._begun:
                self._folder.write_summary(summary)
            reason = summary.error or summary.missed_budget or summary.missed_drift or time_limit.cut_short(summary)
            self._journal.end(
                StatusEvent(status=summary.status, reason=reason, step=summary.steps, user_error=user_error)
            )
