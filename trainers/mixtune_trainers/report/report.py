"""Makes a finished run's report. Nothing that goes wrong here fails the run: it becomes a warning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Summary
from mixtune_data.plan import DataPlan
from mixtune_data.store import load_held_out, load_plan, load_repeats
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.answers.stored import read_answers
from mixtune_trainers.budget.probes import divide, rows_of
from mixtune_trainers.metrics.judge import judge
from mixtune_trainers.report.earlier import earlier_tasks, kept_in_words
from mixtune_trainers.report.history import RunHistory
from mixtune_trainers.report.page import ReportPage
from mixtune_trainers.report.predictions import Prediction, exact_match, predictions_of
from mixtune_trainers.report.preferences import doubts
from mixtune_trainers.report.rows import Row, read_rows
from mixtune_trainers.report.scores import with_scores
from mixtune_trainers.report.verdict import with_verdict
from mixtune_trainers.self_replay.changes import read_changes
from mixtune_trainers.training.state import TrainerState


class Report:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None], on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._folder = folder
        self._warn = warn
        self._rows: dict[str, list[Row]] = {}
        self._predictions: list[Prediction] = []
        self._left_out: str | None = None

    def judge(self, summary: Summary, selected: TrainerState) -> Summary:
        """The summary with its metrics and its verdict. This comes before the export, for the model card."""
        with self._forgiving("The verdict"):
            plan, held_out = load_plan(self._folder), load_held_out(self._folder)
            judging, _ = divide(plan.spec, selected.sample.for_loss(held_out, plan.spec.seed))
            self._rows = read_rows(self._folder, judging, selected.step)
            summary = summary.model_copy(deep=True)
            sizes = {name: len(rows_of(examples)) for name, examples in held_out.items()}
            for name in selected.sample.loss:
                summary.sources[name].eval_sampled_from = sizes[name]
            with self._forgiving("The metrics of the answers"):
                self._score(summary, plan, selected, sizes)
            judged = with_verdict(summary, plan, selected, self._rows)
            for doubt in doubts(judged.sources, self._rows):
                self._warn(doubt)
            with self._forgiving("The verdict on the earlier run's task"):
                if (tasks := earlier_tasks(plan)) is not None and (kept := kept_in_words(tasks, judged.sources)):
                    judged.verdict = f"{kept} {judged.verdict}"
            return judged
        return summary

    def write(self, summary: Summary) -> Summary:
        """Writes `predictions.jsonl` and `report.html`."""
        with self._forgiving("report.html"):
            folder, spec, plan = self._folder, self._folder.read_spec(), load_plan(self._folder)
            lines = (prediction.model_dump_json() + "\n" for prediction in self._predictions)
            folder.predictions_file.write_bytes("".join(lines).encode())
            history = RunHistory.of(read_events(folder), summary.steps, spec.mix.unit)
            wording = Wording.of_run(folder, plan)
            changes = read_changes(folder, summary.selected_step or 0)
            page = ReportPage(spec, summary, history, self._rows, wording, self._predictions, self._left_out, changes)
            folder.report_file.write_bytes(page.html().encode())
        return summary

    def _score(self, summary: Summary, plan: DataPlan, selected: TrainerState, sizes: dict[str, int]) -> None:
        base, tuned = (read_answers(self._folder, step) for step in (0, selected.step))
        self._predictions, self._left_out = predictions_of(base, tuned), tuned.left_out or base.left_out
        summary.exact_match = exact_match(self._predictions)
        repeats, spec = load_repeats(self._folder), plan.spec.eval.judge
        ask = partial(judge, spec, on_row=self._on_progress) if spec else None
        for source in (source for source in plan.sources if source.name in selected.sample.final):
            name = source.name
            own = [prediction for prediction in self._predictions if prediction.source == name]
            in_all = sizes[name] + len(rows_of(repeats.get(name, [])))
            sampled_from = in_all if selected.sample.final[name] < in_all else None
            summary.sources[name] = with_scores(summary.sources[name], source, own, sampled_from, ask, self._warn)

    @contextmanager
    def _forgiving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            self._warn(f"{what} could not be made ({type(error).__name__}: {cause}). The model is not affected.")
