"""Which files make up a model, and getting them onto this node from a bucket, once."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock

from mixtune.errors import UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location, retried

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
INDEX = ".index.json"

# In order of preference. Repositories often hold the same weights in several formats; we fetch one.
WEIGHT_ENTRIES = (WEIGHTS, WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX, ADAPTER_WEIGHTS)
_TOKENIZER_FILES = ("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.jinja")
SMALL_FILES = (*_TOKENIZER_FILES, "*.json", "*.py")
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10


def read_json(file: Location | Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Copy or download the model again.", "model") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} should hold a JSON object. Copy or download the model again.", "model")
    return content


def weight_files(folder: Location) -> list[str]:
    """The names of the files that should hold the weights in `folder`; none if it has no weights."""
    entry = next((name for name in WEIGHT_ENTRIES if (folder / name).is_file()), None)
    if entry is None:
        return []
    return _shards(folder / entry) if entry.endswith(INDEX) else [entry]


def _shards(index: Location) -> list[str]:
    names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise UserError(f"{index} names {outside[0]}, which is not in the model's own folder.", "model")
    return names


def small_files(folder: Location, *, shared: bool) -> list[str]:
    """The names of the config, tokenizer and code files. A `shared` folder may hold other things, such as data."""
    patterns = _TOKENIZER_FILES if shared else SMALL_FILES
    names = (child.name for child in folder.children())
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def content_digest(folder: Location, names: Iterable[str]) -> str:
    """Tells files apart by their names, sizes and bytes at 16 places, so that it is quick at any size."""
    with ThreadPoolExecutor(16) as pool:
        digests = pool.map(lambda name: name + sampled_digest(folder / name), sorted(names))
        return hashlib.sha256("".join(digests).encode()).hexdigest()


@retried
def sampled_digest(file: Location) -> str:
    size = file.size()
    digest = hashlib.sha256(str(size).encode())
    with file.open_read() as content:
        if size <= 4 * _SAMPLES * _SAMPLE_BYTES:
            digest.update(content.read())
        else:
            for sample in range(_SAMPLES):
                content.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def local_copy(folder: Location, names: list[str]) -> Path:
    """A folder on this node that holds these files of `folder`. Workers on one node share one download."""
    for name in names:
        require_allowed(str(folder / name), "model")
    if folder.local:
        return folder.local
    from huggingface_hub.constants import HF_HOME

    # Beside the Hub's cache, so that one volume holds all models. A file that is replaced gets another folder.
    cache = Path(HF_HOME, "mixtune", content_digest(folder, names)[:32])
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / ".lock"), ThreadPoolExecutor(8) as pool:
        absent = [name for name in names if not (cache / name).exists()]
        list(pool.map(lambda name: (folder / name).copy_to(Location(cache / name)), absent))
    return cache
