"""The weights and configs of an export. Nothing large is read until its file is written, one tensor at a time.

The config comes last, so that a folder whose export was cut off does not load.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from mixtune.runs import base_model
from mixtune.runs.base_model import BASE_FOLDER, BASE_INDEX
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_json
from mixtune.spec import JobSpec, ModelSpec
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan
from mixtune_data.store import load_held_out
from mixtune_trainers.export import configs
from mixtune_trainers.export.rounding import Rounding, measure_rounding
from mixtune_trainers.export.tokenizer import SENTENCEPIECE, TrainedTokenizer, sentencepiece_file
from mixtune_trainers.export.weights import Files, index_file, weight_files, write_safetensors
from mixtune_trainers.models.adapters import lora_settings
from mixtune_trainers.models.architecture import FACTORY_NOTE
from mixtune_trainers.models.as_trained import as_seen_in_4bit
from mixtune_trainers.models.base import Base, empty_module, open_base
from mixtune_trainers.models.naming import aliases
from mixtune_trainers.models.stored import Stored
from mixtune_trainers.models.tuned import PEFT_PREFIX, TOKEN_ROWS, Tuning, tuned_tensors

_GENERATION_CONFIG = "generation_config.json"
_CARRIED_OVER = ("*.py", "*processor_config.json")  # The model's own code, and how it takes images or sound.
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    spec: JobSpec
    plan: DataPlan
    step: int
    tuning: Tuning
    tokenizer: TrainedTokenizer
    shard_bytes: int

    def held_out(self) -> dict[str, list[Example]]:
        """Of the sources that the model was to learn."""
        others = {source.name for source in self.spec.sources if source.replay or source.weight == 0}
        return {name: examples for name, examples in load_held_out(self.folder).items() if name not in others}


@dataclass(frozen=True)
class BaseNeeds:
    """Why an adapter cannot just be put on the base as its owner has it."""

    private: bool = False
    other_stop: bool = False
    grown_to: int | None = None


@dataclass(frozen=True)
class Contents:
    files: Files
    module: nn.Module
    """Without weights."""
    adapter: bool = False
    with_base: bool = False
    needs: BaseNeeds = BaseNeeds()
    rounding: Rounding | None = None


def adapter_contents(trained: Trained, with_base: bool | Literal["auto"]) -> Contents:
    """PEFT and transformers take the stop tokens and the vocabulary from an adapter's base, never from the adapter.

    With the base, transformers finds a config that points to its weights in `base/`, and loads the adapter on top.
    A tool that knows nothing of adapters finds no model at the top, so it cannot take the base for the result.
    """
    spec, tuning = trained.spec, trained.tuning
    module = empty_module(spec.model, torch.float32, buffers=False)
    needs = _base_needs(trained, module)
    with_base = needs != BaseNeeds() if with_base == "auto" else with_base
    # Only the base's files tell whether the config's tie holds.
    base = open_base(spec.model) if with_base or _any_tied(module, tuning.whole_parameters) else None
    module = base.module if base else module

    lora = lora_settings(module, tuning.adapted_layers, spec.tune, dict.fromkeys(tuning.token_layers, tuning.token_ids))
    name = f"./{BASE_FOLDER}" if needs.private else base_name(spec.model)
    small = _small_files(trained)
    files: Files = {ADAPTER_WEIGHTS: partial(write_safetensors, _adapter_tensors(module, tuning)), **small}
    last: Files = {ADAPTER_CONFIG: configs.encoded(configs.adapter_config(lora, name, spec.model.revision))}
    if base and with_base:
        config = _config(trained, module, tied=_is_tied(module), wide=False)
        copy = weight_files(base.tensors, trained.shard_bytes) | small | {CONFIG: configs.encoded(config)}
        files |= {f"{BASE_FOLDER}/{name}": content for name, content in copy.items()}
        files[BASE_INDEX] = index_file(base.tensors, trained.shard_bytes, f"{BASE_FOLDER}/")
        last[CONFIG] = configs.encoded(config | {"transformers_weights": BASE_INDEX})
    return Contents(files | last, module, adapter=True, with_base=with_base, needs=needs)


def whole_contents(trained: Trained) -> Contents:
    spec, tuning = trained.spec, trained.tuning
    base, before = _untuned(spec)
    tensors = tuned_tensors(base.module, before, tuning)
    exact = tuned_tensors(base.module, before, tuning, exact=True)
    # Full tuning computes with a rounded copy of its weights, so in that type the copy is what was measured.
    narrow = {tensor.dtype for name, tensor in tensors.items() if tensor.dtype != exact[name].dtype}
    rounding = None
    if tuning.adapted_layers or narrow != {_PRECISIONS.get(spec.compute.precision)}:
        rounding = measure_rounding(spec.model, before, exact, tensors, list(trained.held_out().values()))
    wide = rounding is not None and rounding.harms
    files = _whole_files(trained, base.module, exact if wide else tensors, wide=wide)
    return Contents(files, base.module, rounding=rounding)


def half_contents(trained: Trained) -> Contents:
    """Whole weights with their matrices in fp16, as GGUF has them. By way of bf16 they would lose three more bits."""

    def halved(tensor: Stored) -> Stored:
        wide_matrix = tensor.dtype == torch.float32 and len(tensor.shape) > 1
        return Stored(tensor.shape, torch.float16, lambda: tensor.read().half()) if wide_matrix else tensor

    base, before = _untuned(trained.spec)
    exact = tuned_tensors(base.module, before, trained.tuning, exact=True)
    tensors = {name: halved(tensor) for name, tensor in exact.items()}
    return Contents(_whole_files(trained, base.module, tensors, wide=False), base.module)


def _untuned(spec: JobSpec) -> tuple[Base, Mapping[str, Stored]]:
    base = open_base(spec.model)
    return base, as_seen_in_4bit(base, spec) if spec.tune.quantize == "4bit" else base.tensors


def _whole_files(trained: Trained, module: nn.Module, tensors: Mapping[str, Stored], *, wide: bool) -> Files:
    adapted = (f"{layer}.weight" for layer in trained.tuning.adapted_layers)
    config = _config(trained, module, tied=_is_tied(module) and not _any_tied(module, adapted), wide=wide)
    return weight_files(tensors, trained.shard_bytes) | _small_files(trained) | {CONFIG: configs.encoded(config)}


def base_name(model: ModelSpec) -> str:
    """As the spec has it, never the copy in a node's cache."""
    if model.weights is not None or base_model.on_hub(model):
        return str(model.weights or model.path)
    return str(base_model.model_folder(model))


def _base_needs(trained: Trained, module: nn.Module) -> BaseNeeds:
    model = trained.spec.model
    config = base_model.read_config(model)
    stops = _base_generation_config(model).get("eos_token_id")
    size = _vocabulary_size(module)
    return BaseNeeds(
        private=base_model.service_id(base_name(model)) is not None,
        other_stop=not trained.tokenizer.trained_stops <= set(stops if isinstance(stops, list) else [stops]),
        grown_to=size if model.new_tokens and size != (config.get("text_config") or config).get("vocab_size") else None,
    )


def _adapter_tensors(module: nn.Module, tuning: Tuning) -> dict[str, Stored]:
    """Under PEFT's names. It loads a parameter that trained in full over the base's own."""
    tied, adapted = aliases(module), set(tuning.adapted_layers)
    tensors = {}
    for name, tensor in tuning.tensors.items():
        for alias in tied.get(name, [name]):
            layer, _, own_name = alias.rpartition(".")
            if name.endswith(TOKEN_ROWS):
                own_name = f"token_adapter.{own_name}"
            elif name in tied and layer in adapted:
                own_name = f"base_layer.{own_name}"
            tensors[PEFT_PREFIX + f"{layer}.{own_name}".lstrip(".")] = tensor
    return tensors


def _config(trained: Trained, module: nn.Module, *, tied: bool, wide: bool) -> configs.Json:
    model = trained.spec.model
    if model.factory is not None:
        return base_model.read_config(model)
    changes: configs.Json = {"tie_word_embeddings": tied} | ({"dtype": "float32"} if wide else {})
    vocabulary = _vocabulary_size(module) if model.new_tokens else None
    return configs.model_config(base_model.read_config(model), trained.tokenizer, changes, vocabulary)


def _small_files(trained: Trained) -> Files:
    model = trained.spec.model
    if model.factory is not None:
        return {
            _GENERATION_CONFIG: configs.encoded(configs.generation_config({}, trained.tokenizer)),
            FACTORY_NOTE: configs.encoded({"format_version": 1, "factory": model.factory}),
        }
    below = base_model.fetch(base_model.adapter_base(model) or model, weights=False)
    carried = (file for pattern in _CARRIED_OVER for file in below.glob(pattern))
    files: Files = {file.name: file.read_bytes() for file in carried if model.trust_remote_code or file.suffix != ".py"}
    if pieces := sentencepiece_file(model):
        files[SENTENCEPIECE] = pieces.read_bytes()
    generation = configs.generation_config(_base_generation_config(model), trained.tokenizer)
    return files | {_GENERATION_CONFIG: configs.encoded(generation)}


def _base_generation_config(model: ModelSpec) -> dict[str, Any]:
    for owner in filter(None, (model, base_model.adapter_base(model))):
        if (file := base_model.fetch(owner, weights=False) / _GENERATION_CONFIG).exists():
            return read_json(file)
    config = base_model.read_config(model)
    return {"eos_token_id": config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))}


def _vocabulary_size(module: Any) -> int:
    return int(module.get_input_embeddings().weight.shape[0])


def _is_tied(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "tie_word_embeddings", False))


def _any_tied(module: nn.Module, names: Iterable[str]) -> bool:
    tied = aliases(module)
    return any(len(tied.get(name, ())) > 1 for name in names)
