"""Internal: the base class and the value types that all sections of the spec share."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator
from pydantic_core import PydanticCustomError, ValidationError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def refusal(message: str, key: str = "") -> PydanticCustomError:
    """An error in our own words. `key` points below the section that raises it."""
    return PydanticCustomError("mixtune", "{message}", {"message": message, "key": key})


def one_of(forms: str) -> WrapValidator:
    """Reports a value that fits no member of a union once, instead of once for each member."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {forms}") from None

    return WrapValidator(validate)


def api_base(url: str, key_variable: str) -> str:
    """Of an OpenAI-compatible API, also from the URL of its chat route."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be an http or https URL, such as http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(f"should have no password or query, since specs are stored. Set {key_variable}")
    return url.rstrip("/").removesuffix("/chat/completions")


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("should be text without NUL characters")
    return text


NotAFlag = BeforeValidator(_not_a_flag)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)

Text = Annotated[str, Field(min_length=1), AfterValidator(_storable)]
Texts = Annotated[list[Text], OneOrMany]
Count = Annotated[int, Field(ge=1), NotAFlag]
Whole = Annotated[int, Field(ge=0), NotAFlag]
Positive = Annotated[float, Field(gt=0), NotAFlag]
NonNegative = Annotated[float, Field(ge=0), NotAFlag]
BelowOne = Annotated[float, Field(ge=0, lt=1), NotAFlag]
Fraction = Annotated[float, Field(gt=0, lt=1), NotAFlag]
Auto = Annotated[Literal["auto"], AnyCase]
Switch = Annotated[bool | Auto, one_of("true, false or auto")]

# Whole numbers stay `int` and fractions `float`, so the type tells which was meant.
WholeOrFraction = Annotated[Whole | Fraction, one_of("a whole number, or a fraction below 1")]
Interval = Annotated[
    Count | Fraction | Annotated[Literal["epoch"], AnyCase],
    one_of("a number of steps, a fraction of the run below 1, or epoch"),
]
