"""Internal: the `self_replay` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from mixtune.spec.fields import NotAFlag, Section, Text


class SelfReplaySpec(Section):
    """Holds a chat model to its own answers on other questions than yours."""

    share: Annotated[float, Field(gt=0, le=0.9), NotAFlag] | None = None
    """Of each step's loss, at the start. It is chosen from the data unless given, and rises with too much drift."""
    prompts: Text | None = None
    """A text file of requests whose answers must not change, one a line."""
    max_drift: Annotated[float, Field(ge=0, le=1), NotAFlag] = 0.1
    """The share of held-out prompts whose own answer may come to begin otherwise, by more than a near tie."""


def _section_or_switch(value: Any, _handler: Any) -> SelfReplaySpec | Literal[False] | None:
    """Not through the union, whose members would show in the key of an error."""
    if value is None or value is False:
        return value
    return SelfReplaySpec.model_validate({} if value is True else value)


SelfReplayField = Annotated[
    SelfReplaySpec | Literal[False] | None,
    WrapValidator(_section_or_switch, json_schema_input_type=SelfReplaySpec | bool | None),
]
