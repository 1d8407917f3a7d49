"""What the service and a chat replica say to each other. A replica holds one base model, and adapters beside it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from mixtune.spec import ModelSpec

WEIGHTS_FILE, ADDRESS_FILE = "weights.json", "address.json"


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Address(_Message):
    """A replica writes this into its folder once it listens."""

    url: str
    token: str


class Weights(_Message):
    """What one replica loads."""

    model: ModelSpec
    four_bit: bool = False
    version: str = ""
    """Changes when other weights are written to the same place."""


class Served(_Message):
    """One of the models that a replica answers as."""

    model: ModelSpec
    is_adapter: bool = False
    """`model` is a LoRA adapter, to be put beside the replica's weights. Otherwise it is those weights."""
    run: str | None = None
    """The run whose tokenizer, template and system prompt make the prompt; else they are the model's own."""
    version: str = ""
    environment: dict[str, str] = Field(default_factory=dict)
    """Says which places may be read for it."""


class Sampling(_Message):
    """What is None follows the model's generation config."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = Field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()


class ChatTask(_Message):
    served: Served
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = Field(default_factory=list)
    most_calls: int | None = None
    template_args: dict[str, Any] = Field(default_factory=dict)
    sampling: Sampling = Sampling()


class NotReady(_Message):
    """The task was not taken. Ask again."""

    type: Literal["not_ready"] = "not_ready"
    state: Literal["loading", "waiting"]
    message: str


class Failure(_Message):
    type: Literal["failure"] = "failure"
    cause: Literal["request", "too_long", "model", "busy", "lost"]
    message: str
    param: str | None = None


class Call(_Message):
    name: str
    arguments: str
    """JSON."""


class Piece(_Message):
    """The first is empty, and says that the task is taken. The last has a `finish`."""

    type: Literal["piece"] = "piece"
    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Literal["stop", "length", "tool_calls"] | None = None
    prompt_tokens: int
    completion_tokens: int = 0


Reply = NotReady | Failure | Piece
REPLY = TypeAdapter[Reply](Annotated[Reply, Field(discriminator="type")])


def is_last(reply: Reply) -> bool:
    return not isinstance(reply, Piece) or reply.finish is not None
