"""What `mixtune eval` finds. Fields may be added; none is ever removed or given another meaning."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict

RESULT_FILE, PREDICTIONS_FILE = "result.json", "predictions.jsonl"


class _Documented(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Score(_Documented):
    value: float
    rows: int
    interval: tuple[float, float] | None
    """95%: Wilson's for a share of rows, and else by a bootstrap, where the rows allow one."""
    difference: float | None = None
    """From the first model's value."""
    difference_interval: tuple[float, float] | None = None
    """95%, drawing each row with both models' answers."""


class ModelScores(_Documented):
    name: str
    shots: int
    """The solved rows in its prompt."""
    scores: dict[str, Score]
    clean_scores: dict[str, Score] = {}
    """Without the rows that one of the runs has trained on, if there are such rows and others too."""
    cut_off: int
    """Answers that had not ended at the limit on their tokens."""
    seconds: float
    """Of generating."""


class AnsweredRow(_Documented):
    """A line of the predictions file."""

    origin: str
    """The row's place, as `file:line`."""
    prompt: str
    reference: str
    answers: dict[str, str]
    """By the model's name."""
    repeat: bool
    """One of the runs has trained on this row, or on one nearly like it."""

    @staticmethod
    def lines(rows: Iterable["AnsweredRow"]) -> bytes:
        return b"".join(row.model_dump_json().encode() + b"\n" for row in rows)


class EvaluationResult(_Documented):
    format_version: int = 1
    rows: int
    """Every model is scored on the same."""
    rows_available: int
    """More than `rows` if those are a sample."""
    seed: int
    repeated_rows: int
    max_tokens: int
    models: list[ModelScores]
    notes: list[str]
    """What was left out or assumed, and why."""
    examples: list[AnsweredRow]
    """Some rows, shortened. Those on which the models differ come first."""
