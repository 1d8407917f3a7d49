"""What follows the last step: the exported model and the report."""

from collections.abc import Callable

from mixtune.runs import written
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune_trainers.compare.benchmarks import run_benchmarks
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.export.export import export_run
from mixtune_trainers.report.report import Report
from mixtune_trainers.training.state import TrainerState, judged_sources


def deliver(
    spec: JobSpec,
    folder: RunFolder,
    journal: Journal,
    summary: Summary,
    selected: TrainerState,
    on_progress: Callable[[], None],
) -> Summary:
    journal.emit(StatusEvent(status="exporting", reason=f"the model of step {selected.step}."))
    report = Report(folder, journal.warn, on_progress)
    summary = report.judge(summary, selected)
    for name, source in summary.sources.items():
        before, after = source.eval_loss_before, source.eval_loss_after
        if name in judged_sources(spec) and before is not None and (after is None or after >= before):
            journal.warn(f"Held-out loss on {name} did not fall: the model has not learned it.")
    for output, merge in ((folder.model, False), (folder.merged, True)):
        written.files_of(folder).remove(output.name)
        if left := list(output.files()):
            journal.warn(f"{output} holds {left[0]}, which mixtune did not write. It stays, and is not of this model.")
        if not merge or spec.export.merge:
            export_run(folder, selected.step, output, merge=merge, summary=summary)
    if spec.eval.benchmarks:
        journal.emit(StatusEvent(status="exporting", reason="the benchmarks."))
        summary = summary.model_copy(update={"benchmarks": run_benchmarks(spec, folder, journal.warn, on_progress)})
    journal.emit(StatusEvent(status="exporting", reason="the report."))
    journal.flush()
    with written.replacing(folder, written.REPORT):
        return report.write(summary)
