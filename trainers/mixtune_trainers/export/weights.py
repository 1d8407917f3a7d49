"""Writing sharded safetensors one tensor at a time. The library's own writer wants a whole file's tensors at once."""

import json
import struct
from collections.abc import Callable, Mapping
from functools import partial

import torch

from mixtune.runs.model_files import INDEX, WEIGHTS
from mixtune.runs.storage import Location, retried
from mixtune_trainers.models.stored import SAFETENSORS_DTYPES, Stored

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


Files = dict[str, bytes | Callable[[Location], None]]
"""By name, the content or what writes it."""


def write_files(files: Files, folder: Location) -> None:
    for name, content in files.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            content(folder / name)


def weight_files(tensors: Mapping[str, Stored], shard_bytes: int) -> Files:
    shards = _shards(tensors, shard_bytes)
    files: Files = {name: partial(write_safetensors, shard) for name, shard in shards.items()}
    return files if len(shards) == 1 else files | {WEIGHTS + INDEX: index_file(tensors, shard_bytes)}


def index_file(tensors: Mapping[str, Stored], shard_bytes: int, folder: str = "") -> bytes:
    places = {name: folder + file for file, shard in _shards(tensors, shard_bytes).items() for name in shard}
    index = {"metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())}, "weight_map": places}
    return json.dumps(index, indent=2).encode()


def _shards(tensors: Mapping[str, Stored], shard_bytes: int) -> dict[str, dict[str, Stored]]:
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.bytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.bytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


@retried
def write_safetensors(tensors: Mapping[str, Stored], file: Location) -> None:
    # Widest dtypes first, so that every tensor is aligned for readers that map the file.
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.bytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open_write() as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            value = tensors[name].read()
            if (value.shape, value.dtype) != (tensors[name].shape, tensors[name].dtype):
                raise ValueError(f"{name} was announced as {tensors[name].meta()}, but is {value.to('meta')}")
            stream.write(value.contiguous().view(-1).view(torch.uint8).numpy().data)
