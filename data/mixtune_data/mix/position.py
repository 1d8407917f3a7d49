"""Where a run stands in its data. Checkpoints store this, so later releases must go on reading it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer

from mixtune.errors import UserError
from mixtune_data.batch import Counts
from mixtune_data.rows.windows import WindowStart


class Cursor(BaseModel):
    """The place of a source's next example."""

    model_config = ConfigDict(frozen=True)

    passes: int = 0
    example: int = 0
    """How many this pass has given."""
    # The rest is for a streamed source.
    window: WindowStart = WindowStart()
    in_window: int = 0
    rows_read: int = 0
    skipped: dict[str, int] = {}
    """Like `rows_read`, of the first pass and up to the window's start."""


class SourcePosition(BaseModel):
    model_config = ConfigDict(frozen=True)

    cursor: Cursor = Cursor()
    credit: int = 0
    owed: float = 0.0
    delivered: Counts = Counts()

    @field_serializer("credit")
    def _as_text(self, credit: int) -> str:
        return str(credit)  # too large for many JSON readers


class Position(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    fingerprint: str
    step: int = 0
    epochs: float = 0.0
    sources: dict[str, SourcePosition]

    @staticmethod
    def read(stored: dict[str, Any], fingerprint: str) -> "Position":
        try:
            position = Position.model_validate(stored)
        except ValidationError:
            raise UserError("The checkpoint's place in the data was written by a newer mixtune. Upgrade it.") from None
        if position.fingerprint != fingerprint:
            raise UserError("The checkpoint was trained on other data than this run folder holds.")
        return position
