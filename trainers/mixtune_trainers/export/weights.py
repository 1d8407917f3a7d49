"""Writing sharded safetensors one tensor at a time. The library's own writer wants a whole file's tensors at once."""

import json
import struct
from collections.abc import Mapping

import torch

from mixtune.runs.model_files import INDEX, WEIGHTS
from mixtune.runs.storage import Location, retried
from mixtune_trainers.models.stored import SAFETENSORS_DTYPES, Stored

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def write_weights(tensors: Mapping[str, Stored], output: Location, shard_bytes: int = SHARD_BYTES) -> None:
    shards = _divided(tensors, shard_bytes)
    if len(shards) == 1:
        write_safetensors(tensors, output / WEIGHTS)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(shard, output / file)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())}, "weight_map": files}
    (output / (WEIGHTS + INDEX)).write_bytes(json.dumps(index, indent=2).encode())


def _divided(tensors: Mapping[str, Stored], shard_bytes: int) -> list[dict[str, Stored]]:
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.bytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.bytes
    return shards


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
