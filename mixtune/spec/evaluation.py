"""Internal: what `mixtune eval` is asked, on the command line or as a job of the service."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from mixtune.errors import UserError
from mixtune.spec.fields import AnyCase, Count, NotAFlag, Section, Text, Whole, refusal
from mixtune.spec.keys import with_values
from mixtune.spec.messages import explain
from mixtune.spec.metrics import JudgeSpec
from mixtune.spec.model import ModelSpec, path_alone
from mixtune.spec.sources import SourceSpec

MOST_ROWS = 100_000
READING = ("format", "columns", "ignore", "min_rating", "template", "answer_markers")
"""The settings of a source that say what its rows mean."""
_DATA_KEYS = {*READING, "name", "path", "split", "subset", "revision", "system", "encoding", "sheet", "max_broken"}


class Candidate(ModelSpec):
    """One of the models that are scored."""

    step: Annotated[Whole, Field(le=10**9)] | None = None
    """A run's checkpoint, instead of its delivered model."""

    @property
    def model(self) -> ModelSpec:
        return ModelSpec.model_validate(self.model_dump(exclude={"step"}))


class ScoredData(SourceSpec):
    """The rows that are scored. They are read as a source's are."""

    name: Annotated[Text, Field(max_length=200)] = "data"

    @model_validator(mode="after")
    def _nothing_is_trained(self) -> Self:
        if idle := sorted(self.model_fields_set - _DATA_KEYS - {"metrics"}):
            raise refusal("has no effect where nothing is trained. Remove it", idle[0])
        return self


class OneDevice(Section):
    """The models are loaded one after the other, each on one device."""

    accelerator: Text | None = None
    device: Annotated[Literal["auto", "cpu", "gpu"], AnyCase] = "auto"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accelerator and self.device == "cpu":
            raise refusal("is a GPU, and compute.device is cpu. Keep one of them", "accelerator")
        return self


class EvaluationSpec(Section):
    """Several models' answers to the same rows. Each model is compared with the first."""

    name: Annotated[Text, Field(max_length=200)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32), NotAFlag] = 42
    priority: Annotated[int, Field(gt=-(2**31), lt=2**31), NotAFlag] = 0
    models: list[Annotated[Candidate, BeforeValidator(path_alone, json_schema_input_type=Candidate | Text)]] = Field(
        min_length=1, max_length=16
    )
    data: Annotated[ScoredData, BeforeValidator(path_alone, json_schema_input_type=ScoredData | Text)]
    rows: Annotated[Count, Field(le=MOST_ROWS)] | None = None
    """A seeded sample of this size; all rows unless given."""
    shots: Annotated[Whole, Field(le=1000)] = 0
    """Each model that is no run is also scored with so many solved rows in its prompt."""
    shots_from: Text | None = None
    """Where those come from. Unless given, they are taken out of `data`."""
    max_tokens: Annotated[Count, Field(le=2**17)] | None = None
    """Of an answer; twice the longest reference, and 16 more, unless given."""
    judge: JudgeSpec | None = None
    compute: OneDevice = OneDevice()

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def changed(self, values: Mapping[str, Any]) -> "EvaluationSpec":
        return parse_evaluation(with_values(self.given(), values))

    def paths(self) -> dict[str, str]:
        """Every setting that names something to read, by its key."""
        named = {"data.path": self.data.path, "shots_from": self.shots_from}
        for index, model in enumerate(self.models):
            named |= {f"models[{index}].{key}": getattr(model, key) for key in ("path", "tokenizer", "weights")}
            named[f"models[{index}].chat_template"] = None if model.inline_template else model.chat_template
        return {key: path for key, path in named.items() if path is not None}

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.shots_from and not self.shots:
            raise refusal("needs shots: the number of rows to take from it", "shots_from")
        if "judge" in (self.data.metrics or ()) and self.judge is None:
            raise refusal("is missing, and the metric judge needs its url and model", "judge")
        if self.judge and len(self.models) < 2 and not self.shots:
            raise refusal("compares two models' answers. Name another model, or give shots", "judge")
        for index, model in enumerate(self.models):
            if model.new_tokens:
                raise refusal("would be tokens that were never trained. Remove it", f"models[{index}].new_tokens")
        return self


def parse_evaluation(settings: object) -> EvaluationSpec:
    """Raises `UserError` with the key and the fix."""
    if not isinstance(settings, Mapping):
        raise UserError("An evaluation is a mapping with at least the keys models and data.")
    try:
        return EvaluationSpec.model_validate(settings)
    except ValidationError as error:
        raise explain(error, EvaluationSpec) from None
