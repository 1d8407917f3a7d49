"""Tensors in files, known by name, shape and dtype, and read only when asked for."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mixtune.errors import UserError
from mixtune.runs.factory_config import entry

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "module.")  # Left by DistributedDataParallel and torch.compile.
_USUAL_KEYS = ("model", "state_dict", "model_state_dict")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def stored_tensors(files: Iterable[Path], key: str | None = None) -> dict[str, Stored]:
    """The tensors in safetensors or `torch.save` files. `key` says where the state dict sits in the latter."""
    tensors: dict[str, Stored] = {}
    for file in files:
        tensors |= _in_safetensors(file) if file.suffix == ".safetensors" else _in_pickle(file, key)
    return tensors


def without_wrappers(tensors: dict[str, Stored], names: Iterable[str]) -> dict[str, Stored]:
    """`tensors` under the module's own `names`, if they were saved through a wrapper."""
    wanted = set(names)
    for prefix in _WRAPPER_PREFIXES:
        if wanted.isdisjoint(tensors) and all(name.startswith(prefix) for name in tensors):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return tensors


def _in_safetensors(file: Path) -> dict[str, Stored]:
    try:
        # Not mapped: each page that was read would count as this process's memory until the whole file is done.
        opened = safe_open(file, framework="pt", backend="pread")
    except SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.", "model") from None
    tensors = {}
    for name in opened.keys():  # noqa: SIM118
        part = opened.get_slice(name)
        if part.get_dtype() not in SAFETENSORS_DTYPES:
            raise UserError(f"{name} in {file} is stored as {part.get_dtype()}, which cannot be trained.", "model")
        dtype = SAFETENSORS_DTYPES[part.get_dtype()]
        tensors[name] = Stored(tuple(part.get_shape()), dtype, partial(opened.get_tensor, name))
    return tensors


def _in_pickle(file: Path, key: str | None) -> dict[str, Stored]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        objects = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        raise UserError(
            f"{file} holds Python objects ({objects}), and loading them would run code from the file. "
            "Save it again with tensors and plain values only.",
            "model.weights",
        ) from None
    except RuntimeError:
        raise UserError(f"{file} is damaged, or is no file from torch.save.", "model") from None
    if key is None and isinstance(content, Mapping) and not _is_state_dict(content):
        key = next((usual for usual in _USUAL_KEYS if usual in content), None)
    state = content if key is None else entry(content, key, file, "model.weights_key")
    if not _is_state_dict(state):
        keys = ", ".join(map(str, list(content)[:12])) if isinstance(content, Mapping) else "none"
        raise UserError(
            f"No state dict is at {key or 'the top'} of {file}. Set model.weights_key to the right one of: {keys}.",
            "model.weights_key",
        )
    return {name: Stored(tuple(tensor.shape), tensor.dtype, tensor.clone) for name, tensor in state.items()}


def _is_state_dict(content: object) -> bool:
    return isinstance(content, Mapping) and bool(content) and all(isinstance(v, Tensor) for v in content.values())
