"""Makes a finished run's report. Nothing that goes wrong here fails the run: it becomes a warning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoTokenizer

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import local_copy
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec
from mixtune_data.store import load_held_out, load_plan
from mixtune_trainers.budget.probes import divide
from mixtune_trainers.report.answers import Answers, answer
from mixtune_trainers.report.history import History
from mixtune_trainers.report.page import ReportPage
from mixtune_trainers.report.predictions import exact_match, predictions_of
from mixtune_trainers.report.preferences import doubts
from mixtune_trainers.report.questions import Question, Wording, held_out_questions
from mixtune_trainers.report.rows import Row, read_rows
from mixtune_trainers.report.verdict import with_verdict
from mixtune_trainers.training.state import TrainerState

_LEAST_SECONDS, _MOST_SECONDS, _SHARE_OF_TRAINING = 20, 300, 0.05
_GPU_WAIT_SECONDS, _GPU_LOAD_SECONDS = 60, 1200


class Report:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._rows: dict[str, list[Row]] = {}

    def judge(self, summary: Summary, selected: TrainerState) -> Summary:
        """The summary with its verdict. This comes before the export, so that the model card has it."""
        with self._forgiving("The verdict"):
            plan = load_plan(self._folder)
            judging, _ = divide(plan.spec, load_held_out(self._folder))
            self._rows = read_rows(self._folder, judging, selected.step)
            judged = with_verdict(summary, plan, selected, self._rows)
            for doubt in doubts(judged.sources, self._rows):
                self._warn(doubt)
            return judged
        return summary

    def write(self, summary: Summary) -> Summary:
        """Writes `predictions.jsonl` and `report.html` from the exported model. The summary gains exact match."""
        with self._forgiving("report.html"):
            folder, spec, wording = self._folder, self._folder.read_spec(), self._wording()
            answers = self._answers(spec, summary, wording)
            predictions = predictions_of(answers, wording)
            summary = summary.model_copy(update={"exact_match": exact_match(answers, predictions)})
            folder.predictions_file.write_bytes("".join(one.model_dump_json() + "\n" for one in predictions).encode())
            history = History.of(read_events(folder), summary.steps, spec.mix.unit)
            page = ReportPage(spec, summary, history, self._rows, wording, predictions, answers.left_out)
            folder.report_file.write_bytes(page.html().encode())
        return summary

    def _wording(self) -> Wording:
        plan, saved = load_plan(self._folder), self._folder.data / "tokenizer"
        code = plan.spec.model.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(local_copy(saved, list(saved.files())), trust_remote_code=code)
        chat = plan.tokenizer.has_template or any(source.chat for source in plan.sources)
        return Wording(tokenizer, chat=chat, system=plan.system_prompt)

    def _answers(self, spec: JobSpec, summary: Summary, wording: Wording) -> Answers:
        with self._forgiving("The report's answers"):
            clients = {name: rows for name, rows in self._rows.items() if summary.sources[name].role == "client"}
            examples = {name: [row.example for row in rows] for name, rows in (clients or self._rows).items()}
            questions = [*map(wording.of_prompt, spec.eval.prompts), *held_out_questions(examples, wording)]
            if not questions:
                return Answers([])
            parameters = summary.trainable_parameters + summary.frozen_parameters
            seconds = min(max(_SHARE_OF_TRAINING * summary.seconds, _LEAST_SECONDS), _MOST_SECONDS)
            # A factory's code may be on the driver's path alone.
            if spec.compute.device == "gpu" and spec.model.factory is None:
                return _answer_on_gpu(self._folder, questions, parameters, seconds, spec.compute.accelerator)
            return answer(self._folder, questions, parameters, "cpu", seconds)
        return Answers([], "Generating them failed; a notice among the run's events has the error.")

    @contextmanager
    def _forgiving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            self._warn(f"{what} could not be made ({type(error).__name__}: {cause}). The model is not affected.")


def _answer_on_gpu(
    folder: RunFolder, questions: list[Question], parameters: int, seconds: float, accelerator: str | None
) -> Answers:
    """As a task, since the driver's node may have no GPU, or one that belongs to another job."""
    import ray

    kind: dict[str, Any] = {"accelerator_type": accelerator}
    on_gpu = ray.remote(num_gpus=1, num_cpus=0, max_retries=0, max_calls=1, **kind)
    task: Any = on_gpu(_started_then_answer).remote(folder, questions, parameters, seconds)
    try:
        if not ray.wait([task], timeout=_GPU_WAIT_SECONDS)[0]:
            return Answers([], f"No GPU came free within {_GPU_WAIT_SECONDS} s of the end of training.")
        next(task)
        if not ray.wait([task], timeout=_GPU_LOAD_SECONDS + seconds)[0]:
            return Answers([], "Loading the models took too long.")
        answers: Answers = ray.get(next(task))
        return answers
    finally:
        ray.cancel(task, force=True)


def _started_then_answer(
    folder: RunFolder, questions: list[Question], parameters: int, seconds: float
) -> Iterator[Answers | None]:
    yield None
    yield answer(folder, questions, parameters, "gpu", seconds)
