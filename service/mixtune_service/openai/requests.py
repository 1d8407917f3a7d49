"""OpenAI's request for a fine-tuning job, as a spec. Pure."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from mixtune.errors import UserError
from mixtune.spec import JobSpec, parse_spec
from mixtune.spec.fields import Count, Fraction, NotAFlag, Positive, Text, one_of
from mixtune_service.openai.objects import base_rate, client_source

# Where a spec's key came from, so that an error names what the caller wrote.
_FIELDS = {
    "model.path": "model",
    "name": "suffix",
    "sources[0].path": "training_file",
    "sources[0].eval_path": "validation_file",
    "sources[0].beta": "method.dpo.hyperparameters.beta",
    "sources[1].path": "replay.path",
}


class _RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Hyperparameters(_RequestModel):
    batch_size: Annotated[Count | Literal["auto"] | None, one_of("a whole number from 1, or auto")] = "auto"
    """Examples a step."""
    learning_rate_multiplier: Annotated[Positive | Literal["auto"] | None, one_of("a number above 0, or auto")] = "auto"
    """Times 2e-4, or 2e-5 for DPO. A job shows what `auto` came to from its first step on."""
    n_epochs: Annotated[Count | Literal["auto"] | None, one_of("a whole number from 1, or auto")] = "auto"

    def chosen(self) -> dict[str, float]:
        return {name: value for name, value in self if value not in (None, "auto")}


class DpoHyperparameters(Hyperparameters):
    beta: Annotated[Positive | Literal["auto"] | None, one_of("a number above 0, or auto")] = "auto"
    """The higher, the closer the model stays to the one that it started from."""


class Supervised(_RequestModel):
    hyperparameters: Hyperparameters | None = None


class DpoMethod(_RequestModel):
    hyperparameters: DpoHyperparameters | None = None


class Method(_RequestModel):
    type: Literal["supervised", "dpo"]
    supervised: Supervised | None = None
    dpo: DpoMethod | None = None


class Replay(_RequestModel):
    path: Text
    """As `sources[].path` in a spec."""
    weight: Fraction | None = None
    """Its share of the mix; 0.1 unless given."""


class FineTuningRequest(_RequestModel):
    model: Text
    """As `model` in a spec: a Hub id, or `job:<id>`, which is what `fine_tuned_model` holds."""
    training_file: Text
    validation_file: Text | None = None
    suffix: Annotated[str, Field(max_length=64)] | None = None
    """Becomes the job's name."""
    seed: Annotated[int, NotAFlag] | None = None
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    hyperparameters: Hyperparameters | None = None
    method: Method | None = None
    integrations: list[Any] | None = None
    """Not supported."""
    replay: Annotated[Replay | Text | StrictBool | None, one_of("a path, a path and a weight below 1, or false")] = None
    """mixtune's own: general data to mix in against forgetting. `false` turns the operator's default off."""
    settings: dict[str, Any] | None = None
    """mixtune's own: any other settings of a spec, such as `{"compute.workers": 2}`."""

    def tuning(self) -> dict[str, float]:
        """The hyperparameters that were chosen, in either place."""
        section = self.method and (self.method.dpo if self.method.type == "dpo" else self.method.supervised)
        inner = section.hyperparameters.chosen() if section and section.hyperparameters else {}
        outer = self.hyperparameters.chosen() if self.hyperparameters else {}
        for name, value in outer.items():
            if inner.get(name, value) != value:
                param = f"hyperparameters.{name}"
                raise UserError(f"{param} differs from the one under method. Give it once.", param)
        return outer | inner


def refuse_unsupported(document: Any) -> None:
    """Before validation, which would only call `method.reinforcement` unknown."""
    fields = document if isinstance(document, dict) else {}
    if isinstance(method := fields.get("method"), dict) and "type" in method:
        if method["type"] not in ("supervised", "dpo"):
            raise UserError(f"The method {method['type']!r} is not supported; supervised and dpo are.", "method.type")
        other = "dpo" if method["type"] == "supervised" else "supervised"
        if method.get(other):
            raise UserError(f"method.{other} does not go with the type {method['type']}. Remove it.", f"method.{other}")
    if fields.get("integrations"):
        raise UserError("integrations is not supported. Leave it out.", "integrations")


def to_spec(request: FineTuningRequest, default_replay: str | None) -> JobSpec:
    """As at OpenAI, every row of the training file is trained, and the last checkpoint is the result."""
    tuning = request.tuning()
    training: dict[str, Any] = {"name": "training", "path": request.training_file}
    training |= {"eval_path": request.validation_file} if request.validation_file else {"holdout": 0}
    if request.method:  # Otherwise the rows decide, so that a file of pairs never loses its rejected answers unasked.
        training["objective"] = "dpo" if request.method.type == "dpo" else "sft"
    training |= {"beta": tuning["beta"]} if "beta" in tuning else {}
    sources = [training]
    if replay := _replay(request, default_replay):
        sources.append({"name": "replay", "path": replay.path, "replay": True})
        if replay.weight:
            training["weight"], sources[1]["weight"] = 1 - replay.weight, replay.weight
    optional = {
        "name": request.suffix or None,
        "seed": request.seed,
        "train.epochs": tuning.get("n_epochs"),
        "train.batch_examples": tuning.get("batch_size"),
    }
    spec = parse_spec({"model": request.model, "sources": sources, "eval": {"select": "last"}})
    spec = spec.changed({key: value for key, value in optional.items() if value is not None} | (request.settings or {}))
    if multiplier := tuning.get("learning_rate_multiplier"):
        rate = spec.train.learning_rate or base_rate(spec, client_source(spec).objective)
        spec = spec.changed({"train.learning_rate": rate * multiplier})
    return spec


def in_openai_terms(error: UserError) -> UserError:
    if field := _FIELDS.get(error.param or ""):
        return type(error)(error.message.replace(str(error.param), field, 1), field)
    return error


def _replay(request: FineTuningRequest, default: str | None) -> Replay | None:
    if request.replay is True and not default:
        raise UserError("replay: this service has no default. Give the path of a general corpus.", "replay")
    chosen = default if request.replay in (None, True) else request.replay
    return chosen if isinstance(chosen, Replay) else Replay(path=chosen) if isinstance(chosen, str) else None
