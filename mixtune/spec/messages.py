"""Internal: turns pydantic's findings into sentences that name the key and the fix."""

import difflib
import reprlib
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mixtune.errors import UserError
from mixtune.spec.keys import join_key
from mixtune.spec.other_trainers import advice_for

_MOST_SHOWN = 10


def explain(error: ValidationError, root: type[BaseModel]) -> UserError:
    # A misspelt key also makes the right one missing; the misspelling is the cause, so it comes first.
    findings = sorted(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")[:_MOST_SHOWN]
    return UserError.of_all([UserError(f"{_key(one)} {_complaint(one, root)}", _key(one)) for one in findings])


def _key(finding: ErrorDetails) -> str:
    below = finding.get("ctx", {}).get("key")
    return join_key([*finding["loc"], below] if below else finding["loc"])[:200] or "The spec"


def _complaint(finding: ErrorDetails, root: type[BaseModel]) -> str:
    value = finding["input"]
    shown = reprlib.repr(value)
    match finding["type"]:
        case "mixtune":
            return f"{finding['msg']}."
        case "extra_forbidden":
            return f"is not a setting. {_suggestion(finding['loc'], root)}"
        case "missing":
            return "is missing."
        case "model_type" | "dict_type":
            return f"should be a mapping of keys to values, not {shown}."
        case "string_type" if value is not None and not isinstance(value, dict | list):
            return f"should be text, but {shown} reads as another type. Put it in quotes."
        case "string_pattern_mismatch":
            return f"should look like package.module:function, not {shown}."
        case "too_short" | "string_too_short":
            return "is empty."
        case "int_parsing" | "int_type" | "int_from_float":
            return f"should be a whole number, not {shown}."
        case "int_parsing_size":
            return f"is far too large: {shown}."
        case "float_parsing" | "float_type":
            return f"should be a number such as 0.5 or 1e-5, not {shown}."
        case "bool_parsing" | "bool_type":
            return f"should be true or false, not {shown}."
    _, should, rest = finding["msg"].partition("should ")
    return f"should {rest}, not {shown}." if should else f"is wrong: {finding['msg']}."


def _suggestion(location: tuple[str | int, ...], root: type[BaseModel]) -> str:
    section = root
    for part in location[:-1]:
        if isinstance(part, str):
            section = _section_in(section.model_fields[part].annotation) or section
    typed = str(location[-1])[:200].strip().lower()
    if typed not in section.model_fields and (advice := advice_for(typed)):
        return advice
    elsewhere = [
        key for key in _all_keys(root) if key.rpartition(".")[2] == typed and typed not in section.model_fields
    ]
    nearest = difflib.get_close_matches(typed, section.model_fields, n=1)
    if elsewhere or nearest:
        return f"Did you mean {' or '.join(elsewhere or nearest)}?"
    return f"The settings here are {', '.join(section.model_fields)}."


def _section_in(annotation: Any) -> type[BaseModel] | None:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _all_keys(root: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in root.model_fields.items():
        section = _section_in(field.annotation)
        prefix = name if section is field.annotation else f"{name}[]"
        keys += [f"{prefix}.{inner}" for inner in section.model_fields] if section else [name]
    return keys
