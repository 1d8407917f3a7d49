"""Internal: a source's `synthesize` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mixtune.spec.fields import Count, NotAFlag, Section, Text, api_base, refusal

KEY_VARIABLE = "MIXTUNE_SYNTHESIS_API_KEY"
BASE = "base"


class SynthesisSpec(Section):
    """Has a model write questions and answers from the source's text, and answers to its bare prompts."""

    model: Text = BASE
    """`base` for the job's own, a Hub id, or with `url` the name that the server knows."""
    url: Text | None = None
    """The base of an OpenAI-compatible API. Its key is read from MIXTUNE_SYNTHESIS_API_KEY."""
    questions: Annotated[Count, Field(le=50)] = 5
    """The most questions about one passage."""
    wordings: Annotated[Count, Field(le=10)] = 3
    """Of each question."""
    passage_chars: Annotated[int, Field(ge=50, le=50_000), NotAFlag] = 1000
    """The most characters of a passage."""
    max_tokens: Annotated[Count, Field(le=2**17)] = 1024
    """Of an answer to a bare prompt. One that is cut off is left out."""
    timeout: Annotated[float, Field(gt=0, le=600), NotAFlag] = 300
    """Seconds for one request to `url`."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        return url and api_base(url, KEY_VARIABLE)

    @model_validator(mode="after")
    def _server_knows_the_model(self) -> Self:
        if self.url and "model" not in self.model_fields_set:
            raise refusal("is missing. Give the name under which the server at url knows it", "model")
        return self


def _written_out(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return {"model": value} if isinstance(value, str) else value


SynthesisField = Annotated[
    SynthesisSpec | None, BeforeValidator(_written_out, json_schema_input_type=SynthesisSpec | bool | str | None)
]
