"""Internal: a source's `redact` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from mixtune.spec.fields import AnyCase, Section

Action = Annotated[Literal["mask", "drop", "keep"], AnyCase]


class RedactSpec(Section):
    """`mask` the value, `drop` its row, or `keep` it. A key or a card number without a choice stops a job."""

    keys: Action | None = None
    """API keys, access tokens and private keys."""
    cards: Action | None = None
    accounts: Action | None = None
    emails: Action | None = None
    phones: Action | None = None


def _written_out(value: Any) -> Any:
    if isinstance(value, bool):
        value = "mask" if value else "keep"
    if isinstance(value, str):
        if value.strip().lower() in ("mask", "drop", "keep"):
            return dict.fromkeys(RedactSpec.model_fields, value)
        value = value.split(",")
    return {str(kind).strip().lower(): "mask" for kind in value} if isinstance(value, list) else value


RedactField = Annotated[
    RedactSpec | None, BeforeValidator(_written_out, json_schema_input_type=RedactSpec | bool | str | list[str] | None)
]
