"""The config that a user's own module is built from, read without torch and without running anything in the file."""

import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixtune.errors import UserError
from mixtune.runs.model_files import CONFIG, read_json


class _Opaque:
    """Stands in for every class and function that a `.pt` file names, tensors included."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Opaque

    def persistent_load(self, _: object) -> None:
        return None


def factory_config(weights: Path, config_key: str | None) -> dict[str, Any]:
    """The config under `config_key` in the file; without a key, `config.json` beside it or its `config` entry."""
    if config_key is None and (weights.parent / CONFIG).exists() and weights.suffix == ".safetensors":
        return read_json(weights.parent / CONFIG)
    content = _plain_content(weights)
    if config_key is None and "config" not in content and (weights.parent / CONFIG).exists():
        return read_json(weights.parent / CONFIG)
    config = entry(content, config_key or "config", weights, "model.config_key")
    try:
        config = json.loads(config if isinstance(config, str) else json.dumps(config))
    except (TypeError, ValueError):
        config = None
    if not isinstance(config, dict):
        raise UserError(
            f"The config in {weights} is not a dict of plain values. Save it as one, such as with "
            "dataclasses.asdict(config): objects are not loaded, since that would run code from the file.",
            "model.config_key",
        )
    return config


def entry(content: Any, key: str, file: Path, param: str) -> Any:
    """`content[key]`, where dots in `key` may lead into nested dicts."""
    found = content
    for part in [key] if isinstance(content, Mapping) and key in content else key.split("."):
        if not isinstance(found, Mapping) or part not in found:
            keys = ", ".join(map(str, list(found)[:12])) if isinstance(found, Mapping) else ""
            raise UserError(f"{file} has no entry {key!r}. Set {param} to the right one of: {keys or 'none'}.", param)
        found = found[part]
    return found


def _plain_content(weights: Path) -> Mapping[str, Any]:
    try:
        if weights.suffix == ".safetensors":
            with weights.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                return dict(json.loads(file.read(min(length, 100 << 20))).get("__metadata__", {}))
        with zipfile.ZipFile(weights) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            content = _PlainValues(archive.open(name)).load()
    except (zipfile.BadZipFile, pickle.UnpicklingError, struct.error, StopIteration, AttributeError, ValueError):
        raise UserError(
            f"{weights} is damaged, or is no file from torch.save or safetensors.", "model.weights"
        ) from None
    if not isinstance(content, Mapping):
        raise UserError(
            f"{weights} holds a whole pickled object. Save its state dict and its config in a dict instead.",
            "model.weights",
        )
    return content
