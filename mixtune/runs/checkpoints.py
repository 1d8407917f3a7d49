"""A checkpoint's manifest, which is written last: a folder without one is no checkpoint.

Each rank writes its own flat slices of the parameters. The manifest maps parameter names to files and ranges, so any
number of workers can read what any other number wrote.
"""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, Field, JsonValue, ValidationError

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location, retried
from mixtune.runs.written import tidy

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_SHARD = re.compile(r"rank-[0-9]+(-[0-9]+\.safetensors)?")


class FileRecord(BaseModel):
    size: int
    sha256: str


class Slice(BaseModel):
    """Elements `start` to `stop` of a flattened parameter, and of its optimizer state, are in `file`."""

    file: str
    start: int
    stop: int


class ParameterRecord(BaseModel):
    shape: list[int]
    slices: list[Slice]


class ShardRecord(BaseModel):
    """What one rank wrote."""

    files: dict[str, FileRecord]
    parameters: dict[str, ParameterRecord]
    engine: dict[str, JsonValue] = Field(default_factory=dict)
    """The engine's scalars, such as the optimizer's step count and the loss scale; the same on every rank."""


class Manifest(ShardRecord):
    format_version: int = FORMAT_VERSION
    step: int
    time: float = 0
    eval_losses: dict[str, float | None] = Field(default_factory=dict)
    """By source, if this step was evaluated."""
    loop: dict[str, JsonValue] = Field(default_factory=dict)
    """The training loop's state: data position, totals and early stopping."""

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())


def merge_records(step: int, records: Iterable[ShardRecord]) -> Manifest:
    manifest = Manifest(step=step, files={}, parameters={})
    for record in records:
        manifest.files.update(record.files)
        manifest.engine.update(record.engine)
        for name, parameter in record.parameters.items():
            merged = manifest.parameters.setdefault(name, ParameterRecord(shape=parameter.shape, slices=[]))
            merged.slices = sorted([*merged.slices, *parameter.slices], key=lambda piece: piece.start)
    return manifest


def write_manifest(folder: RunFolder, manifest: Manifest) -> None:
    (folder.checkpoint(manifest.step) / MANIFEST).write_bytes(manifest.model_dump_json().encode())


def read_manifest(checkpoint: Location) -> Manifest | None:
    """`None` if the manifest is missing or damaged."""
    try:
        manifest = Manifest.model_validate_json((checkpoint / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None
    if manifest.format_version > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer mixtune (format {manifest.format_version}). Upgrade.")
    return manifest


def _step_folders(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9][0-9]*)", child.name) for child in folder.checkpoints.children())
    return sorted(int(name[1]) for name in names if name)


def checkpoint_steps(folder: RunFolder) -> list[int]:
    """The steps of which anything was saved, whole or not, in order."""
    return [step for step in _step_folders(folder) if _own_files(folder.checkpoint(step))]


def list_checkpoints(folder: RunFolder) -> list[Manifest]:
    """The checkpoints that have a manifest, oldest first."""
    manifests = (read_manifest(folder.checkpoint(step)) for step in _step_folders(folder))
    return [manifest for manifest in manifests if manifest]


def delete_checkpoint(folder: RunFolder, step: int) -> None:
    """What a user has put beside its files stays."""
    with ThreadPoolExecutor(16) as pool:
        files = _own_files(folder.checkpoint(step))
        for together in (files[:1], files[1:]):
            list(pool.map(Location.delete, together))
    tidy(folder.checkpoint(step))


def _own_files(checkpoint: Location) -> list[Location]:
    """The manifest first. Without a sound one, the ranks' files are known by the names that only they get."""
    if checkpoint.is_file():
        return []
    if manifest := read_manifest(checkpoint):
        return [checkpoint / name for name in (MANIFEST, *manifest.files) if "/" not in name and name.strip(".")]
    shards = [child for child in checkpoint.children() if _SHARD.fullmatch(child.name)]
    return [checkpoint / MANIFEST, *shards] if shards else []


@retried
def file_damage(file: Location, record: FileRecord, *, checksum: bool = True) -> str | None:
    """What is wrong with one of a checkpoint's files, if anything."""
    if not file.exists():
        return f"{file.name} is missing"
    if file.size() != record.size:
        return f"{file.name} has {file.size():,} of {record.size:,} bytes"
    if not checksum:
        return None
    digest = hashlib.sha256()
    with file.open_read() as content:
        while piece := content.read(16 << 20):
            digest.update(piece)
    return None if digest.hexdigest() == record.sha256 else f"{file.name} does not match its checksum"
