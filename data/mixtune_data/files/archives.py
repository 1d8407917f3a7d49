"""A zip or tar archive as a folder. A process unpacks it once, into a nameless file that goes with the process."""

import io
import os
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from mixtune.errors import UserError
from mixtune.runs import tar
from mixtune_data.files.file import KINDS, DataFile
from mixtune_data.files.opening import expands_too_far, expansion_limit, open_plain, open_stored

MAX_MEMBERS = 100_000
_PIECE_BYTES = 1 << 20
_ENCRYPTED = 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, ValueError)

_unpacked: dict[tuple[str, int], "_Unpacked"] = {}
_lock = threading.Lock()


def members(archive: DataFile) -> list[DataFile]:
    """Named from the folder that holds them all."""
    with _lock:
        _unpacked[archive.url, archive.size] = unpacked = _Unpacked(archive)
    folder = os.path.commonpath([os.path.dirname(name) for name in unpacked.places] or [""])
    return [
        DataFile(archive.url, name[len(folder) :].lstrip("/"), size, archive=archive, member=name)
        for name, (_, size) in unpacked.places.items()
    ]


def open_member(archive: DataFile, name: str) -> io.RawIOBase:
    with _lock:
        if (key := (archive.url, archive.size)) not in _unpacked:
            _unpacked[key] = _Unpacked(archive)
    if name not in _unpacked[key].places:
        raise UserError(f"{archive.name} no longer holds {name}.")
    return _Member(_unpacked[key], name)


class _Unpacked:
    def __init__(self, archive: DataFile) -> None:
        self.spool = tempfile.TemporaryFile(prefix="mixtune-")  # noqa: SIM115
        weakref.finalize(self, self.spool.close)
        self.places: dict[str, tuple[int, int]] = {}
        """Each member's start and size."""
        try:
            for name, size, content in _zipped(archive) if archive.suffix == ".zip" else _tarred(archive):
                parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/.")]
                if parts and parts[0] != "__MACOSX":
                    self._add(archive, "/".join(parts), size, content)
        except _DAMAGE as error:
            raise UserError(f"{archive.name} cannot be unpacked ({error}). Copy or pack it again.") from None
        self.spool.flush()

    def _add(self, archive: DataFile, name: str, size: int, content: IO[bytes]) -> None:
        if len(self.places) >= MAX_MEMBERS:
            raise UserError(f"{archive.name} holds over {MAX_MEMBERS:,} files. Unpack it, and name the folder.")
        self.places[name] = self.spool.tell(), size
        if DataFile("", name, size).suffix in KINDS:
            if self.spool.tell() + size > expansion_limit(archive):
                raise expands_too_far(archive)
            shutil.copyfileobj(content, self.spool, _PIECE_BYTES)


def _zipped(archive: DataFile) -> Iterator[tuple[str, int, IO[bytes]]]:
    with open_stored(archive) as stream, zipfile.ZipFile(stream) as opened:
        for entry in opened.infolist():
            if entry.flag_bits & _ENCRYPTED:
                raise UserError(f"{archive.name} is locked with a password. Unpack it, and name the folder.")
            if not entry.is_dir():
                with opened.open(entry) as content:
                    yield entry.filename, entry.file_size, content


def _tarred(archive: DataFile) -> Iterator[tuple[str, int, IO[bytes]]]:
    with open_plain(archive) as stream:
        for member, content in tar.members(iter(lambda: stream.read(_PIECE_BYTES), b"")):
            if content is not None:
                yield member.name.encode(errors="replace").decode(), member.size, content
            elif not member.isdir():
                raise UserError(f"{member.name!r} in {archive.name} is no plain file. Make the archive with tar -h.")


class _Member(io.RawIOBase):
    def __init__(self, unpacked: _Unpacked, name: str) -> None:
        self._unpacked, self._position = unpacked, 0
        self._start, self._size = unpacked.places[name]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(min(len(buffer), self._size - self._position), 0)
        block = os.pread(self._unpacked.spool.fileno(), wanted, self._start + self._position)
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
