"""From a checkpoint to a model folder, in one process that holds one tensor at a time."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.checkpoints import Manifest, file_damage, list_checkpoints, read_manifest
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, read_json
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec, ModelSpec
from mixtune_trainers.checkpoints.shards import ShardReader
from mixtune_trainers.export import configs
from mixtune_trainers.export.card import Card
from mixtune_trainers.export.tokens import Tokens, read_tokens
from mixtune_trainers.export.weights import SHARD_BYTES, write_safetensors, write_weights
from mixtune_trainers.models.adapters import lora_settings
from mixtune_trainers.models.architecture import FACTORY_NOTE
from mixtune_trainers.models.base import empty_module, open_base
from mixtune_trainers.models.naming import aliases
from mixtune_trainers.models.selection import select
from mixtune_trainers.models.stored import Stored
from mixtune_trainers.models.structure import changes_its_weight
from mixtune_trainers.models.tuned import PEFT_PREFIX, Tuning, check_mergeable, plain_name, tuned_tensors

_GENERATION_CONFIG = "generation_config.json"
_CARRIED_OVER = ("*.py", "*processor_config.json")  # The model's own code, and how it takes images or sound.
_EARLIER_EXPORT = (CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, "model*.safetensors*")


def check_export(spec: JobSpec) -> None:
    """Refuses, before any training, an `export.merge` that could not be done after it."""
    if spec.export.merge and spec.tune.method == "lora":
        module = empty_module(spec.model, torch.float32, buffers=False)
        check_mergeable(module, list(select(module, spec.tune).adapted), "export.merge")


def export_run(
    folder: RunFolder,
    step: int,
    output: Location,
    *,
    merge: bool,
    summary: Summary | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes an adapter for LoRA, unless `merge` is set or PEFT could not load its base; else whole weights.

    The config is written last, so a folder whose export was cut off does not load.
    """
    spec = folder.read_spec()
    tuning = _tuning(folder.checkpoint(step), kept_manifest(folder, step), spec)
    adapter = bool(tuning.adapted_layers) and not (merge or spec.model.factory or base_model.adapter_base(spec.model))
    module, tensors = _adapter_tensors(spec.model, tuning) if adapter else _whole_tensors(spec.model, tuning)
    tokens = read_tokens(folder, trust_remote_code=spec.model.trust_remote_code)

    for child in output.children():
        if any(fnmatch(child.name, pattern) for pattern in _EARLIER_EXPORT):
            child.delete()
    if adapter:
        write_safetensors(tensors, output / ADAPTER_WEIGHTS)
    else:
        write_weights(tensors, output, shard_bytes)
    (folder.data / "tokenizer").copy_to(output)
    if spec.model.factory is None:
        _write_base_files(spec.model, tokens, output)
    else:
        _write_json(output / _GENERATION_CONFIG, configs.generation_config({}, tokens))
        _write_json(output / FACTORY_NOTE, {"format_version": 1, "factory": spec.model.factory})
    card = Card(
        spec=spec,
        step=step,
        summary=summary,
        base=_base_name(spec.model),
        on_hub=base_model.on_hub(spec.model),
        adapter=adapter,
        chat=tokens.chat,
        model_class=_auto_class(module),
        whole_parameters=bool(tuning.whole_parameters),
        mergeable=not any(changes_its_weight(module.get_submodule(name)) for name in tuning.adapted_layers),
    )
    (output / "README.md").write_bytes(card.text().encode())
    _write_json(output / (ADAPTER_CONFIG if adapter else CONFIG), _config(spec, module, tuning, tokens, adapter))


def kept_manifest(folder: RunFolder, step: int, *, checksums: bool = False) -> Manifest:
    manifest = read_manifest(folder.checkpoint(step))
    if manifest is None:
        kept = ", ".join(str(other.step) for other in list_checkpoints(folder)) or "none"
        raise UserError(f"{folder} has no checkpoint of step {step}. The steps that it kept: {kept}.", "step")
    for name, record in manifest.files.items():
        if damage := file_damage(folder.checkpoint(step) / name, record, checksum=checksums):
            raise UserError(f"The checkpoint of step {step} is damaged: {damage}. Export another step.", "step")
    return manifest


def _tuning(checkpoint: Location, manifest: Manifest, spec: JobSpec) -> Tuning:
    reader = ShardReader(checkpoint, manifest)
    tensors = {
        plain_name(name): Stored(tuple(record.shape), torch.float32, partial(reader.whole, name))
        for name, record in manifest.parameters.items()
    }
    return Tuning(tensors, spec.tune.alpha / spec.tune.rank)


def _whole_tensors(model: ModelSpec, tuning: Tuning) -> tuple[nn.Module, dict[str, Stored]]:
    base = open_base(model)
    return base.module, tuned_tensors(base.module, base.tensors, tuning)


def _adapter_tensors(model: ModelSpec, tuning: Tuning) -> tuple[nn.Module, dict[str, Stored]]:
    """Under PEFT's names. It loads a parameter that trained in full over the base's own."""
    module = empty_module(model, torch.float32, buffers=False)
    if _any_tied(module, tuning.whole_parameters):
        module = open_base(model).module  # Only the base's files tell whether the config's tie holds.
    tied, adapted = aliases(module), set(tuning.adapted_layers)
    tensors = {}
    for name, tensor in tuning.tensors.items():
        for alias in tied.get(name, [name]):
            layer, _, own_name = alias.rpartition(".")
            wrapped = name in tied and layer in adapted
            tensors[PEFT_PREFIX + (f"{layer}.base_layer.{own_name}" if wrapped else alias)] = tensor
    return module, tensors


def _config(spec: JobSpec, module: nn.Module, tuning: Tuning, tokens: Tokens, adapter: bool) -> configs.Json:
    if adapter:
        lora = lora_settings(module, tuning.adapted_layers, spec.tune)
        return configs.adapter_config(lora, _base_name(spec.model), spec.model.revision)
    if spec.model.factory is not None:
        return base_model.read_config(spec.model)
    adapted = {f"{layer}.weight" for layer in tuning.adapted_layers}
    tied = getattr(module.config, "tie_word_embeddings", False) and not _any_tied(module, adapted)
    return configs.model_config(base_model.read_config(spec.model), tokens, tied=tied)


def _any_tied(module: nn.Module, names: Iterable[str]) -> bool:
    tied = aliases(module)
    return any(len(tied.get(name, ())) > 1 for name in names)


def _base_name(model: ModelSpec) -> str:
    """As the user knows it, never the copy in a node's cache."""
    if model.weights is not None or base_model.on_hub(model):
        return str(model.weights or model.path)
    return str(base_model.model_folder(model))


def _auto_class(module: nn.Module) -> str:
    other = type(module).__module__.startswith("transformers.") and (
        MODEL_FOR_CAUSAL_LM_MAPPING.get(type(module.config), None) is not type(module)
    )
    return "AutoModelForImageTextToText" if other else "AutoModelForCausalLM"


def _write_base_files(model: ModelSpec, tokens: Tokens, output: Location) -> None:
    own = base_model.fetch(model, weights=False)
    below = base_model.fetch(base_model.adapter_base(model) or model, weights=False)
    for file in _carried_over(below, code=model.trust_remote_code):
        (output / file.name).write_bytes(file.read_bytes())
    found = [folder / _GENERATION_CONFIG for folder in (own, below) if (folder / _GENERATION_CONFIG).exists()]
    earlier = read_json(found[0]) if found else {"eos_token_id": base_model.read_config(model).get("eos_token_id")}
    _write_json(output / _GENERATION_CONFIG, configs.generation_config(earlier, tokens))


def _carried_over(folder: Path, *, code: bool) -> list[Path]:
    return [file for pattern in _CARRIED_OVER for file in folder.glob(pattern) if code or file.suffix != ".py"]


def _write_json(file: Location, content: Mapping[str, Any]) -> None:
    file.write_bytes(json.dumps(content, indent=2).encode() + b"\n")
