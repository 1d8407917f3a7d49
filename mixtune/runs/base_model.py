"""Finding the model that a run starts from: on the Hub, in a folder or bucket, or as an earlier run's result."""

import functools
import hashlib
import os
import re
import time
from pathlib import Path
from typing import Any

from mixtune.errors import UserError
from mixtune.runs import model_files
from mixtune.runs.confinement import Confinement, code_allowed, current, require_allowed
from mixtune.runs.factory_config import factory_config
from mixtune.runs.folder import RunFolder
from mixtune.runs.hub_model import hub_copy
from mixtune.runs.model_files import ADAPTER_CONFIG, CONFIG, read_json, small_files, weight_files
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec

BASE_FOLDER, BASE_INDEX = "base", "base.safetensors.index.json"
"""Where an exported adapter keeps a copy of its base, and what its `config.json` finds those weights by."""

_LIMIT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_seq_length",
    "max_sequence_length",
    "block_size",
    "context_length",
)


def pin(model: ModelSpec) -> ModelSpec:
    """Checks that the model is there, and returns the spec that finds the same one on any node and any day."""
    if on_hub(model):
        model = model.model_copy(update={"revision": fetch(model, weights=False).name})
    elif model.revision is not None:
        raise UserError("model.revision works only with a model on the Hub. Remove it.", "model.revision")
    elif model.path is not None:
        model = _with_earlier_code(model.model_copy(update={"path": str(_place(model))}))
    read_config(model)
    return model


def on_hub(model: ModelSpec) -> bool:
    path = model.path
    return path is not None and "://" not in path and not path.startswith(("/", ".", "~")) and not os.path.exists(path)


def model_folder(model: ModelSpec) -> Location:
    """Where the files of a model that is not on the Hub are."""
    if model.path is None:
        return _weights_place(model).parent
    place = _place(model)
    if RunFolder(place).holds_run() and not (place / CONFIG).exists():
        place = RunFolder(place).model
        if not place.exists():
            raise UserError(f"The run in {model.path} has no model yet. Let it finish, or export a step.", "model")
    elif not place.exists():
        raise UserError(f"The model folder {model.path} does not exist.", "model")
    elif place.is_file():
        raise UserError(
            f"{model.path} is a file. Give the model's folder, or model.factory and model.weights for your own module.",
            "model",
        )
    return place


def fetch(model: ModelSpec, *, weights: bool) -> Path:
    """A folder on this node with the model's config and tokenizer, and with its weights if asked.

    For a LoRA run this is the adapter's folder: see `adapter_base`. For `model.weights` see `fetch_weights_file`.
    """
    if model.path is not None and model.path.startswith("job:"):
        raise UserError(f"{model.path} works only on the service. Name that job's run folder instead.", "model")
    if model.path is not None and on_hub(model):
        return hub_copy(model.path, model.revision, weights=weights)
    if not weights and "://" in (model.path or model.weights or ""):
        recent = _recent_copy(model.model_dump_json(), int(time.monotonic() / 60))
        if recent.exists():
            return recent
    return _copy(model, weights=weights)


@functools.lru_cache(maxsize=8)
def _recent_copy(model: str, minute: int) -> Path:
    """A start asks for the config many times, and each look at a bucket is dozens of requests."""
    return _copy(ModelSpec.model_validate_json(model), weights=False)


def _copy(model: ModelSpec, *, weights: bool) -> Path:
    folder = model_folder(model)
    names = small_files(folder, shared=model.path is None)
    names += _present_weights(folder) if weights and model.weights is None else []
    return model_files.local_copy(folder, names)


def fetch_weights_file(model: ModelSpec) -> Path:
    """`model.weights`, on this node."""
    file = _weights_place(model)
    beside = [CONFIG] if (file.parent / CONFIG).exists() else []
    return model_files.local_copy(file.parent, [file.name, *beside]) / file.name


def adapter_base(model: ModelSpec) -> ModelSpec | None:
    """If `model` is a LoRA adapter, the model that it was trained on."""
    folder = None if model.weights else fetch(model, weights=False)
    if folder is None or not (folder / ADAPTER_CONFIG).exists():
        return None
    if (folder / CONFIG).exists() and read_json(folder / CONFIG).get("transformers_weights") != BASE_INDEX:
        return None
    adapter = read_json(folder / ADAPTER_CONFIG)
    if not on_hub(model):
        beside = model_folder(model) / BASE_FOLDER
        if (folder / CONFIG).exists() or adapter.get("base_model_name_or_path") == f"./{BASE_FOLDER}":
            adapter = {"base_model_name_or_path": str(beside)}
    if not adapter.get("base_model_name_or_path"):
        raise UserError(f"The adapter {model.path} does not name its base model in {ADAPTER_CONFIG}.", "model")
    base = ModelSpec(
        path=adapter["base_model_name_or_path"],
        revision=adapter.get("revision"),
        trust_remote_code=model.trust_remote_code,
    )
    try:
        has_config = (fetch(base, weights=False) / CONFIG).exists()
    except UserError as error:
        raise UserError(f"{model.path} is a LoRA adapter, and needs its base model. {error}", "model") from None
    if not has_config:
        raise UserError(f"{model.path} is a LoRA adapter, but its base {base.path} has no {CONFIG}.", "model")
    return base


def read_config(model: ModelSpec) -> dict[str, Any]:
    """`config.json` as stored, or the config that the factory is called with."""
    if model.weights is not None:
        return factory_config(fetch_weights_file(model), model.config_key)
    file = fetch(adapter_base(model) or model, weights=False) / CONFIG
    if not file.exists():
        raise UserError(f"{model.path} has no {CONFIG}, so it is neither a model nor a finished run.", "model")
    return read_json(file)


def context_limit(model: ModelSpec) -> int | None:
    """The most tokens that the model takes at once, if its config says."""
    config = read_config(model)
    config = config.get("text_config") or config
    return next((config[key] for key in _LIMIT_KEYS if isinstance(config.get(key), int) and config[key] > 0), None)


def fingerprint(model: ModelSpec) -> str:
    """Equal for a model and its copy in another place; different for other weights."""
    if model.weights is not None:
        sampled = model_files.sampled_digest(_weights_place(model))
        return hashlib.sha256(f"{sampled} {model.weights_key} {model.config_key}".encode()).hexdigest()
    if on_hub(model):
        return fetch(model, weights=False).name
    folder = model_folder(model)
    configs = [CONFIG] if (folder / CONFIG).exists() else []
    return model_files.content_digest(folder, configs + _present_weights(folder))


def service_id(place: str) -> str | None:
    """For a place in the service's own storage, which no caller can reach: the id of its upload or job."""
    for private in confinement.denied if (confinement := current()) else ():
        if Confinement((private,)).permits(place) and (ids := re.findall(r"/(?:files|jobs)/([^/]+)", place)):
            return str(ids[-1])
    return None


def _place(model: ModelSpec) -> Location:
    place = Location(model.path or "")
    require_allowed(str(place), "model")
    return place


def _weights_place(model: ModelSpec) -> Location:
    if model.weights is None:
        raise UserError("model.factory needs model.weights: a .pt or safetensors file.", "model.weights")
    file = Location(model.weights)
    require_allowed(str(file), "model.weights")
    if not file.is_file():
        raise UserError(f"The weights file {model.weights} does not exist.", "model.weights")
    return file


def _present_weights(folder: Location) -> list[str]:
    names = weight_files(folder)
    if absent := [name for name in names if not (folder / name).is_file()]:
        raise UserError(f"{folder / absent[0]} is missing. Copy or download the model again.", "model")
    return names


def _with_earlier_code(model: ModelSpec) -> ModelSpec:
    """An earlier run's result needs the code that the run was given. No other folder can ask for code to be run."""
    run = RunFolder(model_folder(model).parent)
    if model.factory is not None or model_folder(model) not in (run.model, run.merged) or not run.holds_run():
        return model
    require_allowed(str(run.spec_file), "model")
    earlier = run.read_spec().model
    if not code_allowed() or not (earlier.factory or earlier.trust_remote_code):
        return model
    trusted = model.trust_remote_code or earlier.trust_remote_code
    return model.model_copy(update={"factory": earlier.factory, "trust_remote_code": trusted})
