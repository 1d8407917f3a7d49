"""The model that a run starts from: its empty modules, and the stored tensors that fill them."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.model_files import weight_files
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec
from mixtune_data.tokenizer import token_pieces
from mixtune_trainers.models import architecture
from mixtune_trainers.models.dequantize import dequantized, without_mxfp4
from mixtune_trainers.models.naming import Group, aliases, described, group_tensors
from mixtune_trainers.models.new_tokens import with_new_rows
from mixtune_trainers.models.stored import Stored, stored_tensors, without_wrappers
from mixtune_trainers.models.tuned import read_adapter, tuned_tensors


@dataclass(frozen=True)
class Base:
    module: nn.Module
    """Without weights."""
    tensors: dict[str, Stored]
    """By their names in the files."""
    groups: list[Group]
    folder: Path
    """Holds the config and the model's own code."""


def empty_module(model: ModelSpec, dtype: torch.dtype, *, buffers: bool, untied: bool = False) -> nn.Module:
    """Needs only the config. Without `buffers` nothing is allocated, not even for a moment."""
    if model.factory is not None:
        return architecture.factory_module(model.factory, base_model.read_config(model))
    new_ids, model = token_pieces(model), base_model.adapter_base(model) or model
    trust, name = model.trust_remote_code, str(model.path)
    config = architecture.transformers_config(base_model.fetch(model, weights=False), name, trust_remote_code=trust)
    if new_ids:
        config.get_text_config().vocab_size = max(config.get_text_config().vocab_size, max(new_ids) + 1)
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with nullcontext() if buffers else torch.device("meta"):
        return architecture.transformers_module(config, name, dtype, trust_remote_code=trust)


def open_base(model: ModelSpec, dtype: torch.dtype = torch.float32, *, buffers: bool = False) -> Base:
    """Fetches the weights, and checks from the files' headers that every tensor is there in the right shape.

    Every worker reaches the same verdict before the first collective, so a bad file cannot leave one waiting.
    """
    module = empty_module(model, dtype, buffers=buffers)
    folder, tensors = _stored(model, module)
    if model.new_tokens:
        tensors = with_new_rows(module, tensors, token_pieces(model))
    base = Base(module, tensors, group_tensors(module, tensors), folder)
    if model.factory is None and _tie_is_false(base):
        module = empty_module(model, dtype, buffers=buffers, untied=True)
        base = replace(base, module=module, groups=group_tensors(module, tensors))
    _check_complete(base, str(model.weights or model.path), strict=model.factory is not None)
    return base


def _stored(model: ModelSpec, module: nn.Module) -> tuple[Path, dict[str, Stored]]:
    if model.weights is not None:
        file = base_model.fetch_weights_file(model)
        return file.parent, without_wrappers(stored_tensors([file], model.weights_key), module.state_dict())
    folder = base_model.fetch(model, weights=True)
    if earlier := base_model.adapter_base(model):
        folder_below, tensors = _stored(earlier, module)
        return folder_below, tuned_tensors(module, tensors, read_adapter(folder))
    names = weight_files(Location(folder))
    if not names:
        raise UserError(f"{model.path} has no weights: neither model.safetensors nor pytorch_model.bin.", "model")
    tensors = stored_tensors(folder / name for name in names)
    quantization = architecture.quantization_of(module.config) if model.factory is None else {}
    if quantization.get("quant_method") == "fp8":
        tensors = dequantized(tensors, quantization.get("weight_block_size"))
    elif quantization.get("quant_method") == "mxfp4":
        tensors = without_mxfp4(tensors)
    return folder, tensors


def _tie_is_false(base: Base) -> bool:
    """Whether the config ties tensors that differ in the files. As in transformers, the files win."""
    by_name = {group.name: base.tensors[group.stored_names[0]] for group in base.groups}
    for names in {tuple(names) for names in aliases(base.module).values()}:
        copies = [by_name[name] for name in names if name in by_name]
        if any(not torch.equal(copies[0].read(), other.read()) for other in copies[1:]):
            return True
    return False


def _check_complete(base: Base, name: str, *, strict: bool) -> None:
    state = base.module.state_dict()
    found = {key: tensor for group in base.groups for key, tensor in described(group, base.tensors).items()}
    for key, tensor in found.items():
        if state[key].is_floating_point() and (tensor.dtype.itemsize == 1 or not tensor.is_floating_point()):
            if key in dict(base.module.named_buffers()):
                continue  # Attention masks were often saved as bytes.
            raise UserError(
                f"{key} in {name} is stored as {str(tensor.dtype).removeprefix('torch.')}: it is packed or quantised "
                "for inference, and cannot be trained. Use the model's unquantised release.",
                "model",
            )
        if tensor.shape != state[key].shape:
            raise UserError(
                f"{key} has the shape {list(tensor.shape)} in {name}, but the config needs {list(state[key].shape)}.",
                "model",
            )
    optional = getattr(base.module, "_keys_to_ignore_on_load_missing", None) or ()
    computed = {key for key, _ in base.module.named_buffers() if any(re.search(rule, key) for rule in optional)}
    missing = [
        key for key, names in aliases(base.module).items() if key not in computed and found.keys().isdisjoint(names)
    ]
    if missing:
        raise UserError(f"{name} lacks {_some(missing)}. Training from random values there would ruin it.", "model")
    if strict and (extra := [key for key in base.tensors if key not in state]):
        raise UserError(f"{name} holds {_some(extra)}, which the factory's module has no place for.", "model.factory")


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" if len(names) == 1 else f"{len(names)} tensors, such as {', '.join(names[:3])}"
