"""Internal: the `sources` and `mix` sections."""

import io
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mixtune.spec.conditions import parse_condition
from mixtune.spec.fields import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    NotAFlag,
    OneOrMany,
    Section,
    Switch,
    Text,
    Texts,
    Whole,
    WholeOrFraction,
    one_of,
    refusal,
)
from mixtune.spec.metrics import MetricName
from mixtune.spec.redact import RedactField
from mixtune.spec.synthesis import SynthesisField

Share = Annotated[float, Field(ge=0, le=1), NotAFlag]
Dedupe = Annotated[
    Annotated[Literal["exact", "near", "prompt"], AnyCase] | None,
    BeforeValidator(lambda value: ("exact" if value else None) if isinstance(value, bool) else value),
]


class Columns(Section):
    """Which column plays which role, when the names are unusual. A path such as `turns.0.text` names a nested value."""

    text: Text | None = None
    messages: Text | None = None
    system: Text | None = None
    prompt: Text | None = None
    input: Text | None = None
    answer: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    label: Text | None = None
    """Says whether the row's answer is good or bad."""


def lacks_name(source: Any) -> bool:
    return isinstance(source, dict) and "name" not in source and isinstance(source.get("path"), str)


def name_from_path(path: str) -> str:
    """The last part that is no pattern. A URL's query may hold a secret, and is left out."""
    parts = (part.partition(".")[0] for part in reversed(path.partition("?")[0].split("/")))
    return next((part[:100] for part in parts if part and not set(part) & set("*[:@\0")), "data")


class SourceSpec(Section):
    """One dataset in the mix."""

    name: Annotated[Text, Field(max_length=200)] = "data"
    """The file's name without its suffixes, unless given."""
    path: Text
    """A file, folder, glob, URL, `hf://datasets/...`, or an upload's id."""
    split: Text = "train"
    subset: Text | None = None
    revision: Text | None = None
    weight: NonNegative | None = None
    """Share of the mix, normalised; 0 is evaluated and never trained."""
    replay: bool = False
    """General data mixed in against forgetting; it does not decide the run's length."""
    stream: Switch = "auto"
    format: Annotated[Literal["auto", "text", "chat", "prompt", "completion"], AnyCase] = "auto"
    objective: Annotated[Literal["sft", "dpo", "kto"], AnyCase] | None = None
    """Unless given: `dpo` for chosen and rejected answers, `kto` for good and bad ones, and else `sft`."""
    beta: Annotated[float, Field(gt=0, le=100), NotAFlag] = 0.1
    """For `dpo` and `kto`: the higher, the closer the model stays to the one that it started from."""
    columns: Columns = Columns()
    ignore: Texts = Field(default_factory=list)
    """Keys of rows, messages and parts that are read as if they were not there."""
    min_rating: Annotated[float, Field(ge=-1e9, le=1e9), NotAFlag] | None = None
    """An answer with this rating or a higher one is good, and any other is bad."""
    system: Text | None = None
    """A system prompt for the rows that have none."""
    encoding: Text = "utf-8-sig"
    sheet: Text | None = None
    eos: bool = True
    """Close each text row with one trained end token."""
    template: Text | None = None
    """Makes a text row from columns, which are named in braces."""
    answer_markers: Texts = Field(default_factory=list)
    """In a text row, train only what follows the earliest of these."""
    train_on: Annotated[Literal["answers", "last", "all"], AnyCase] = "answers"
    overflow: Annotated[Literal["split", "truncate", "truncate_left", "drop"], AnyCase] | None = None
    """What happens over `train.max_length`; unless given, plain text is split, and a chat at its turns."""
    overlap: Annotated[float, Field(ge=0, le=0.9), NotAFlag] = 0
    min_chars: Whole = 0
    where: Annotated[Text, Field(max_length=20_000)] | None = None
    """Keeps the rows for which it holds, such as `rating >= 4 and lang == 'en'`."""
    dedupe: Dedupe = None
    """Keeps the first of `exact` duplicates, also of `near` ones, or also of all rows with one `prompt`."""
    limit: Count | None = None
    """Keeps a sample of this many rows, drawn by the job's seed, after `where` and `dedupe`."""
    redact: RedactField = None
    """What happens to keys and personal details: `true` masks all, `false` keeps all, a list masks those kinds."""
    synthesize: SynthesisField = None
    """Trains on rows that a model writes from this source, instead of on the source itself."""
    max_broken: Share = 0.1
    """The share of broken rows that is tolerated."""
    shuffle: bool = True
    wait_for_rows: Count | None = None
    """Wait until a growing file has this many rows."""
    holdout: WholeOrFraction | None = None
    """Fraction or number of rows kept for evaluation; 0 for none."""
    eval_path: Text | None = None
    """Rows to evaluate on, instead of a holdout."""
    group_by: Text | None = None
    """A column, such as a customer's id. Rows with one value in it are all trained, or all held out."""
    metrics: Annotated[list[MetricName], OneOrMany, Field(max_length=20)] | None = None
    """How answers to held-out rows are scored; picked from the answers' shape unless given, and `[]` for none."""

    @model_validator(mode="before")
    @classmethod
    def _named_for_its_path(cls, value: Any) -> Any:
        return {"name": name_from_path(value["path"])} | value if lacks_name(value) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding=encoding)
        except LookupError:
            raise ValueError("should be a text encoding such as utf-8, utf-16 or cp1252") from None
        return encoding

    @field_validator("where")
    @classmethod
    def _is_a_condition(cls, where: str | None) -> str | None:
        if where is not None:
            parse_condition(where)
        return where

    @model_validator(mode="after")
    def _rows_can_be_written(self) -> Self:
        if self.synthesize and self.objective in ("dpo", "kto"):
            raise refusal(
                f"writes one answer to a question, which objective: {self.objective} cannot use", "synthesize"
            )
        if self.synthesize and self.wait_for_rows:
            raise refusal("cannot be combined with wait_for_rows. Remove one of them", "synthesize")
        return self

    @model_validator(mode="after")
    def _one_way_to_evaluate(self) -> Self:
        if self.holdout and self.eval_path:
            raise refusal("cannot be combined with eval_path. Remove one of them", "holdout")
        return self

    @model_validator(mode="after")
    def _preferences_are_not_replay(self) -> Self:
        if self.objective in ("dpo", "kto") and self.replay:
            raise refusal(f"cannot be combined with objective: {self.objective}. Remove one of them", "replay")
        if self.objective in ("dpo", "kto") and self.train_on == "all":
            raise refusal(f"cannot be all with objective: {self.objective}, which compares answers", "train_on")
        return self


class MixPhase(Section):
    """Weights that apply from a fraction of the run on."""

    at: Share
    weights: dict[str, NonNegative]


class MixSpec(Section):
    """How the sources are mixed."""

    unit: Annotated[Literal["loss_tokens", "tokens", "examples"], AnyCase] = "loss_tokens"
    """What the weights count."""
    schedule: list[MixPhase] = Field(default_factory=list)
    forgetting_budget: Annotated[Fraction, one_of("a fraction between 0 and 1, such as 0.01 for 1%")] | None = None
    """The largest relative rise of held-out loss on each replay source. Replay share and learning rate follow it."""

    @model_validator(mode="after")
    def _phases_in_order(self) -> Self:
        for index in range(1, len(self.schedule)):
            if self.schedule[index].at <= self.schedule[index - 1].at:
                raise refusal("must be later than the entry before it", f"schedule[{index}].at")
        return self
