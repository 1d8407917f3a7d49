"""Internal: the `model` and `tune` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from mixtune.spec.fields import AnyCase, BelowOne, Count, Positive, Section, Text, Texts, refusal


class ModelSpec(Section):
    """The model to start from."""

    path: Text | None = None
    """A Hub id, a folder, a storage URL, an earlier run's folder, or `job:<id>`."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub; pinned to a commit when the run starts."""
    tokenizer: Text | None = None
    """A Hub id, a folder or a SentencePiece `.model` file, if not the model's own."""
    chat_template: Text | None = None
    """A Jinja template, or a file that holds one, if not the model's own."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to the chat template, and kept in the export."""
    new_tokens: Texts = Field(default_factory=list)
    """Texts that become one token each, with an embedding that trains by either method."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    factory: Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")] | None = None
    """`package.module:function`, which builds your own `nn.Module` from a config dict."""
    weights: Text | None = None
    """With `factory`: a `.pt` or safetensors file."""
    weights_key: Text | None = None
    """Where the state dict sits in `weights`."""
    config_key: Text | None = None
    """Where the config sits in `weights`."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.path is None and self.factory is None:
            raise refusal("is missing. Give a Hub id or a folder, or model.factory for your own module", "path")
        for key in ("weights", "weights_key", "config_key"):
            if self.factory is None and getattr(self, key) is not None:
                raise refusal("works only with model.factory. Name a transformers model with model.path", key)
        if self.factory is not None and self.new_tokens:
            raise refusal("cannot grow a module that model.factory builds. Add them to its own weights", "new_tokens")
        if len(set(self.new_tokens)) < len(self.new_tokens):
            raise refusal("names a token twice. Keep one", "new_tokens")
        return self

    @property
    def inline_template(self) -> bool:
        """Whether `chat_template` is the template itself rather than its file."""
        return self.chat_template is not None and ("{{" in self.chat_template or "{%" in self.chat_template)


def path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


ModelField = Annotated[ModelSpec, BeforeValidator(path_alone, json_schema_input_type=ModelSpec | Text)]


class TuneSpec(Section):
    """Which weights train."""

    method: Annotated[Literal["lora", "full"], AnyCase] = "lora"
    rank: Count = 16
    alpha: Positive = 32
    dropout: BelowOne = 0
    targets: Annotated[Texts, Field(min_length=1)] | None = None
    """The layers that get adapters; all linear layers unless given. `[all-linear, experts]` adds routed experts."""
    dora: bool = False
    quantize: Annotated[Literal["none", "4bit"], AnyCase] | None = None
    """`4bit` keeps the frozen base in four bits (QLoRA)."""
    quantize_experts: bool = True
    """Whether `quantize` takes in routed experts too."""
    also_train: Texts = Field(default_factory=list)
    """With LoRA, parameters trained in full; named as in `freeze`."""
    freeze: Texts = Field(default_factory=list)
    """Globs over parameter names, and the groups `experts`, `router`, `shared_experts`, `embeddings`."""

    @model_validator(mode="after")
    def _lora_settings_need_lora(self) -> Self:
        if self.method == "full":
            for key in ("rank", "alpha", "dropout", "targets", "dora", "quantize", "also_train"):
                default = type(self).model_fields[key].get_default(call_default_factory=True)
                if getattr(self, key) not in (default, "none"):
                    raise refusal("has no effect with tune.method: full. Remove it, or use lora", key)
        return self
