"""A run from its checks to its model, on a folder that this driver has claimed.

What needs torch or Ray Train is imported only once the workers' processes are on their way: see `head_start`.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from mixtune.errors import RunError
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune_data.prepare import DataPlan, load_held_out, prepare
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.code import factory_sources
from mixtune_trainers.driver.defaults import with_defaults, with_layout
from mixtune_trainers.driver.head_start import start_ahead
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.driver.other_nodes import require_shared, stopping_with_node
from mixtune_trainers.driver.placement import Placement
from mixtune_trainers.driver.restarts import Restarts
from mixtune_trainers.driver.resume import write_origin
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.driver.start import Start
from mixtune_trainers.driver.summarise import summarise
from mixtune_trainers.imports import heavy_imports
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.state import TrainerState, limits_of

if TYPE_CHECKING:
    from torch import nn

    from mixtune_trainers.driver.attempt import Outcome


class Run:
    def __init__(self, start: Start, folder: RunFolder, journal: Journal, signals: Signals) -> None:
        self._start = start
        self._spec = start.spec
        self._folder = folder
        self._journal = journal
        self._signals = signals
        self._checkpointer = Checkpointer(folder, start.spec.checkpoints.keep, journal.warn)
        self._parameters = (0, 0)
        self.begun = False
        """Whether the folder's `spec.json` is this command's, and so its `summary.json` is ours to write."""

    def execute(self, connect: Callable[[], None], on_progress: Callable[[str], None]) -> Summary:
        self._journal.emit(StatusEvent(status="preparing", reason="checking the model and the data."))
        connect()
        placement = Placement(self._spec.compute)
        start_ahead(placement.need, placement.foreseen_nodes())
        with heavy_imports():
            from mixtune_trainers.driver.deliver import deliver
            from mixtune_trainers.export.export import check_export
            from mixtune_trainers.models.build import count_parameters, skeleton
        model = skeleton(self._spec.model, self._spec.tune)
        self._parameters = count_parameters(model)
        check_export(self._spec)
        require_shared(self._folder)
        with stopping_with_node(self._journal.warn):
            plan = self._prepare(on_progress)
            self._train(plan, placement, model)
        selected, latest = self._checkpointer.selected(self._spec.eval.select), self._checkpointer.latest
        summary = self.summary(Summary(status="succeeded", stop_reason=latest.stop_reason or ""), selected)
        return deliver(self._spec, self._folder, self._journal, summary, selected)

    def summary(self, ending: Summary, selected: TrainerState | None = None) -> Summary:
        return summarise(ending, self._checkpointer.latest, selected, self._parameters)

    def _prepare(self, on_progress: Callable[[str], None]) -> DataPlan:
        if self._start.new:
            for leftover in (self._folder.spec_file, self._folder.summary_file, self._folder.data):
                leftover.delete()
        plan = prepare(self._spec, self._folder, on_progress)
        for problem in plan.problems:
            self._journal.warn(str(problem))
        held_out = [name for name, examples in load_held_out(self._folder).items() if examples]
        self._spec = with_defaults(plan.spec, plan.steps, held_out)
        for outdated in (self._folder.summary_file, self._folder.report_file, self._folder.predictions_file):
            outdated.delete()
        write_origin(self._folder, self._start.origin)
        self._folder.write_spec(self._spec)
        self.begun = True
        return plan

    def _train(self, plan: DataPlan, placement: Placement, model: "nn.Module") -> None:
        from mixtune_trainers.driver.attempt import Attempt

        restarts, state = Restarts(), self._checkpointer.resume_point()
        while not (state.stop_reason and state.limits == limits_of(self._spec)):
            if self._signals.received:
                raise KeyboardInterrupt
            layout = restarts.capped(self._layout(plan, placement, model))
            self._journal.emit(StatusEvent(status="starting", reason=f"{layout.describe()}.", workers=layout.workers))
            self._folder.write_spec(with_layout(self._spec, layout))
            code = factory_sources(self._spec.model.factory)
            assignment = Assignment(self._spec, self._folder, layout, plan.steps, state, code)
            outcome = Attempt(assignment, placement, self._checkpointer, self._journal, self._signals).run(plan)
            state = self._checkpointer.resume_point()
            if not self._signals.received and not (state.stop_reason and state.step > assignment.state.step):
                restarts = self._restart(restarts, outcome, layout, progressed=state.step > assignment.state.step)
                placement.await_verdict_on_nodes()
                start_ahead(placement.need, placement.foreseen_nodes())

    def _layout(self, plan: DataPlan, placement: Placement, model: "nn.Module") -> Layout:
        from mixtune_trainers.sizing.choose import choose_layout

        workers = placement.wait(lambda reason: self._journal.emit(StatusEvent(status="waiting", reason=reason)))
        return choose_layout(self._spec, placement.devices(workers), workers, longest=plan.longest, model=model).layout

    def _restart(self, restarts: Restarts, outcome: "Outcome", layout: Layout, *, progressed: bool) -> Restarts:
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
