"""A checkpoint's tensors: each rank's flat fp32 slices of the trainable weights and of their Adam moments.

The files are safetensors, with tensors named `weight/<parameter>`, `exp_avg/<parameter>` and `exp_avg_sq/<parameter>`.
They are written and read here as streams, because the library would hold a second copy of a file in memory to upload
it, and cannot read a range out of a bucket.
"""

import hashlib
import json
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor

from mixtune.errors import RunError
from mixtune.runs.checkpoints import FileRecord, Manifest, ParameterRecord, ShardRecord, Slice
from mixtune.runs.storage import Location, retried

FILE_BYTES = 4 << 30
"""A file is closed once it passes this size, so that a failed upload repeats little."""
_TRANSFER_ELEMENTS = 16 << 20
_FP32_BYTES = 4


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one flattened parameter."""

    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    start: int
    tensors: dict[str, Tensor]
    """Flat and of one length: `weight`, `exp_avg` and `exp_avg_sq`."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tensors["weight"])


@dataclass(frozen=True)
class Shard:
    """One rank's part of a checkpoint."""

    rank: int
    pieces: list[Piece]
    engine: dict[str, JsonValue]
    written: threading.Event = field(default_factory=threading.Event)
    """Set once `write_shard` reads the tensors no more, even if it failed."""


def write_shard(shard: Shard, location: Location) -> ShardRecord:
    """Write the shard into a checkpoint's folder. Talks to no other rank, so it may run on a thread."""
    try:
        return _write_pieces(shard, location)
    finally:
        shard.written.set()


def _write_pieces(shard: Shard, location: Location) -> ShardRecord:
    record = ShardRecord(files={}, parameters={}, engine=shard.engine)
    for number, pieces in enumerate(_by_file(shard.pieces)):
        file = f"rank-{shard.rank}-{number}.safetensors"
        tensors = {f"{kind}/{piece.name}": tensor for piece in pieces for kind, tensor in piece.tensors.items()}
        record.files[file] = _write_file(tensors, location / file)
        for piece in pieces:
            where = Slice(file=file, start=piece.start, stop=piece.stop)
            record.parameters[piece.name] = ParameterRecord(shape=list(piece.shape), slices=[where])
    return record


def read_weight(location: Location, manifest: Manifest, name: str) -> Tensor:
    """One whole trained parameter, in fp32."""
    return ShardReader(location, manifest).whole(name)


class ShardReader:
    """Reads any range of a parameter, however the ranks that wrote it had divided it."""

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self._location = location
        self._parameters = manifest.parameters
        self._offsets: dict[str, dict[str, int]] = {}

    def whole(self, name: str, kind: str = "weight") -> Tensor:
        shape = self._parameters[name].shape
        flat = torch.empty(math.prod(shape), dtype=torch.float32)
        self.fill(Piece(name, tuple(shape), 0, {kind: flat}))
        return flat.view(shape)

    def fill(self, piece: Piece) -> None:
        """Overwrite the piece's tensors, which may be on any device, with what the checkpoint holds for them."""
        for kind, tensor in piece.tensors.items():
            for stored, start, stop in self._transfers(piece.name, piece.start, piece.start + len(tensor)):
                offset = self._offset(stored.file, f"{kind}/{piece.name}") + (start - stored.start) * _FP32_BYTES
                content = self._read(stored.file, offset, (stop - start) * _FP32_BYTES)
                values = torch.from_numpy(np.frombuffer(content, "<f4").copy())
                tensor[start - piece.start : stop - piece.start].copy_(values)

    def _transfers(self, name: str, start: int, stop: int) -> Iterator[tuple[Slice, int, int]]:
        for stored in self._parameters[name].slices:
            while stored.start <= start < min(stored.stop, stop):
                end = min(stored.stop, stop, start + _TRANSFER_ELEMENTS)
                yield stored, start, end
                start = end
        if start < stop:
            raise RunError(f"The checkpoint {self._location} is incomplete: it lacks {name} from element {start} on.")

    def _offset(self, file: str, key: str) -> int:
        if file not in self._offsets:
            length = int.from_bytes(self._read(file, 0, 8), "little")
            header = json.loads(self._read(file, 8, length))
            self._offsets[file] = {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
        return self._offsets[file][key]

    def _read(self, file: str, offset: int, length: int) -> bytes:
        content = (self._location / file).read_bytes(offset, length)
        if len(content) != length:
            raise RunError(f"The checkpoint file {self._location / file} is cut short.")
        return content


def _by_file(pieces: Sequence[Piece]) -> list[list[Piece]]:
    files: list[list[Piece]] = []
    size = FILE_BYTES
    for piece in pieces:
        if size >= FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(piece)
        size += sum(tensor.nbytes for tensor in piece.tensors.values())
    return files


@retried
def _write_file(tensors: dict[str, Tensor], file: Location) -> FileRecord:
    digest, size = hashlib.sha256(), 0
    with file.open_write() as stream:
        for part in _content(tensors):
            digest.update(part)
            stream.write(part)
            size += len(part)
    return FileRecord(size=size, sha256=digest.hexdigest())


def _content(tensors: dict[str, Tensor]) -> Iterator[memoryview]:
    yield memoryview(_header(tensors))
    for tensor in tensors.values():
        for part in tensor.split(_TRANSFER_ELEMENTS):
            yield part.cpu().numpy().data.cast("B")


def _header(tensors: dict[str, Tensor]) -> bytes:
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "F32", "shape": [len(tensor)], "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
