"""What follows the last step: the exported model, the report, and the GGUF file and the push that were asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from mixtune.errors import RunError, UserError
from mixtune.runs import base_model, written
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune_trainers.compare.benchmarks import run_benchmarks
from mixtune_trainers.driver.journal import Journal
from mixtune_trainers.export.card import CARD
from mixtune_trainers.export.export import export_gguf, export_run
from mixtune_trainers.export.hub import push_run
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
    for output in (folder.model, folder.merged, folder.gguf):
        written.files_of(folder).remove(output.name)
        if left := list(output.files()):
            journal.warn(f"{output} holds {left[0]}, which mixtune did not write. It stays, and is not of this model.")
    card = export_run(folder, selected.step, folder.model, merge=False, summary=summary)
    if spec.eval.benchmarks:
        journal.emit(StatusEvent(status="exporting", reason="the benchmarks."))
        summary = summary.model_copy(update={"benchmarks": run_benchmarks(spec, folder, journal.warn, on_progress)})
        written.files_of(folder).rewrite(f"{folder.model.name}/{CARD}", replace(card, summary=summary).text().encode())
    if spec.export.merge and card.contents.adapter:
        export_run(folder, selected.step, folder.merged, merge=True, summary=summary)
    summary = _take_elsewhere(spec, folder, journal, summary, selected.step, on_progress)
    journal.emit(StatusEvent(status="exporting", reason="the report."))
    journal.flush()
    with written.replacing(folder, written.REPORT):
        return report.write(summary)


def _take_elsewhere(
    spec: JobSpec, folder: RunFolder, journal: Journal, summary: Summary, step: int, on_progress: Callable[[], None]
) -> Summary:
    """A failure is a warning: the model is there, and either can be made from it again."""
    export, gguf, pushed, job = spec.export, None, None, base_model.service_id(str(folder))
    if export.gguf:
        journal.emit(StatusEvent(status="exporting", reason=f"GGUF at {export.gguf}."))
        again = f"{f'download {job}' if job else 'export RUN'} --format gguf --quantize {export.gguf} --output FOLDER"
        with _forgiving(journal, "The GGUF file was not made", again):
            gguf = export_gguf(folder, step, folder.gguf, export.gguf, summary=summary, on_progress=on_progress)
    if hub := export.hub:
        journal.emit(StatusEvent(status="exporting", reason=f"pushing to {hub.repo}."))
        again = f"push {job or 'RUN'} {hub.repo}{' --public' * hub.public}"
        with _forgiving(journal, "The model was not pushed", again + " --with-system-prompt" * hub.with_system_prompt):
            quantize = export.gguf if gguf else None
            pushed = push_run(
                folder, step, hub, merge=export.merge, quantize=quantize, summary=summary, on_progress=on_progress
            )
    for warning in (warning for made in (gguf, pushed) if made for warning in made.warnings):
        journal.warn(warning)
    return summary.model_copy(update={"gguf": gguf, "hub": pushed})


@contextmanager
def _forgiving(journal: Journal, what: str, command: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}."
        journal.warn(f"{what}. {cause} Nothing is lost: `mixtune {command}` tries again.")
