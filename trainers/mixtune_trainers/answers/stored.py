"""One model's answers, as the workers send them and the run folder keeps them."""

from pydantic import BaseModel

from mixtune.runs.folder import RunFolder
from mixtune_trainers.metrics.figure import Case


class Answer(BaseModel):
    source: str | None
    """None for one of `eval.prompts`, like `origin` and `reference`."""
    origin: str | None
    prompt: str
    reference: str | None
    rejected: str | None = None
    continues_text: bool = False
    repeat: bool = False
    max_new_tokens: int
    text: str
    cut_off: bool = False
    confidence: float | None = None
    """For a wrong label of the delivered model: its probability."""

    @property
    def case(self) -> Case:
        return Case(self.prompt, self.reference or "", self.text)


class Answers(BaseModel):
    format_version: int = 1
    step: int
    rows: list[Answer] = []
    left_out: str | None = None
    """Why some or all are missing."""


def write_answers(folder: RunFolder, answers: Answers) -> None:
    folder.answers(answers.step).write_bytes(answers.model_dump_json().encode())


def read_answers(folder: RunFolder, step: int) -> Answers:
    try:
        return Answers.model_validate_json(folder.answers(step).read_bytes())
    except FileNotFoundError:
        return Answers(step=step, left_out="Generating them failed; a notice among the run's events has the error.")
