"""Internal: the `export` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from mixtune.spec.fields import AnyCase, Section, Switch, one_of

Quantize = Literal["q8_0", "q4_k_m", "f16"]
DEFAULT_QUANTIZE: Quantize = "q8_0"

_NAME = r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"


def _repository(text: str) -> str:
    name = text.strip()
    if not re.fullmatch(f"{_NAME}/{_NAME}", name) or "--" in name or ".." in name or name.endswith(".git"):
        raise ValueError(
            "should be OWNER/NAME, of letters, digits, and single dots or dashes, such as acme/support-bot"
        )
    return name


class HubSpec(Section):
    """The repository on the Hugging Face Hub that gets the model."""

    repo: Annotated[str, AfterValidator(_repository)]
    """`OWNER/NAME`."""
    public: bool = False
    """Everyone may see it. Without this, a new repository is private, and a public one is refused."""
    with_system_prompt: bool = False
    """The system prompt that the rows share goes up too, in the chat template and on the card."""


def _flag_or_type(value: Any) -> Any:
    return (DEFAULT_QUANTIZE if value else None) if isinstance(value, bool) else value


def _repo_alone(value: Any) -> Any:
    return {"repo": value} if isinstance(value, str) else value


class ExportSpec(Section):
    """What is delivered besides `model/`."""

    merge: bool = False
    """Where `model/` is an adapter, also write it merged into the base, as `merged/`."""
    with_base: Switch = "auto"
    """Put a copy of the base beside an adapter; `auto` does where the adapter would not load or stop without it."""
    gguf: Annotated[
        Quantize | None,
        AnyCase,
        BeforeValidator(_flag_or_type, json_schema_input_type=Quantize | bool | None),
        one_of("q8_0, q4_k_m or f16"),
    ] = None
    """Also write a file for llama.cpp and Ollama, in `gguf/`."""
    hub: Annotated[HubSpec | None, BeforeValidator(_repo_alone, json_schema_input_type=HubSpec | str | None)] = None
    """Also push the model to the Hub: `OWNER/NAME`, or a mapping with `repo`."""
