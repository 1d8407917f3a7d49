"""OpenAI's request for a chat completion, as a replica's task. Pure."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from mixtune.errors import UserError
from mixtune.runs.chat import ChatTask, Sampling, Served
from mixtune.spec.fields import NotAFlag, OneOrMany, Text

# They change no answer here, and programs send them as a matter of course.
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_ONLY_AS: dict[str, list[Any]] = {
    "n": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
}

Limit = Annotated[int, Field(ge=1, le=2**31), NotAFlag]
Penalty = Annotated[float, Field(ge=-2, le=2), NotAFlag]
Stop = Annotated[str, Field(min_length=1, max_length=200)]


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)


class ChatMessage(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None


class ChatFunction(_Open):
    name: Text


class ChatTool(_Open):
    type: Literal["function"]
    function: ChatFunction


class StreamOptions(_Open):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """Unless given, a sampling setting is that of the model's generation config, or else has no effect."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    model: Text
    """An id from `/v1/models`, such as `job:<id>`, which is what `fine_tuned_model` holds."""
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=2048)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Limit | None = None
    """2048 unless given."""
    max_tokens: Limit | None = None
    """The older name of `max_completion_tokens`."""
    temperature: Annotated[float, Field(ge=0, le=2), NotAFlag] | None = None
    top_p: Annotated[float, Field(ge=0, le=1), NotAFlag] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), NotAFlag] | None = None
    stop: Annotated[list[Stop], OneOrMany, Field(max_length=16)] = Field(default_factory=list)
    tools: Annotated[list[ChatTool], Field(max_length=128)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Text | None = None
    """Passed to the chat template."""
    top_k: Annotated[int, Field(ge=-1, le=2**31), NotAFlag] | None = None
    """As in vLLM, like the next three."""
    min_p: Annotated[float, Field(ge=0, le=1), NotAFlag] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NotAFlag] | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)


def supported_part(document: Any) -> Any:
    """Before validation. A null is a field that was not given."""
    if not isinstance(document, dict):
        return document
    given = {name: value for name, value in document.items() if value is not None and name not in _WITHOUT_EFFECT}
    for name, values in _ONLY_AS.items():
        if given.get(name, values[0]) not in values:
            raise UserError(f"This {name} is not supported. Leave it out, or serve the model with vLLM.", name)
    return {name: value for name, value in given.items() if name not in _ONLY_AS or name == "tool_choice"}


def task_of(request: ChatRequest, served: Served, written: dict[str, Any]) -> ChatTask:
    """A template prints a tool's keys in their order, so the tools are taken as they were `written`."""
    settings = request.model_dump(include=set(Sampling.model_fields))
    effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    return ChatTask(
        served=served,
        messages=written["messages"],
        tools=written["tools"] if request.tools and request.tool_choice == "auto" else [],
        most_calls=None if request.parallel_tool_calls else 1,
        template_args=effort | request.chat_template_kwargs,
        sampling=Sampling(**settings | {"max_tokens": request.max_completion_tokens or request.max_tokens}),
    )
