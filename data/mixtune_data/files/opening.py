"""Opens a file wherever it is: as stored, decompressed, or as UTF-8 from a given offset."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, cast

from isal import igzip, isal_zlib

from mixtune.errors import UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location, retried
from mixtune_data.files.file import DataFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_EXPANSION = 500
"""Text shrinks 3 to 50 times. A file that grows more than this, and past `ALWAYS_EXPANDABLE`, is refused."""
ALWAYS_EXPANDABLE = 64 << 20
_BUFFER_BYTES = 64 << 10
_BUCKET_BUFFER_BYTES = 4 << 20
_FIRST_READ_BYTES = 256 << 10
_HEAD_BYTES = 128 << 10
_MAX_HEAD_LINES = 2_000_000
_DAMAGE: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error, zstd.ZstdError)
_MAX_POINTER_BYTES = 1024
_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/")


def expansion_limit(file: DataFile) -> int:
    return max(ALWAYS_EXPANDABLE, MAX_EXPANSION * file.size)


def expands_too_far(file: DataFile) -> UserError:
    return UserError(
        f"{file.name} expands to more than {MAX_EXPANSION} times its size, which real data does not. "
        "If that is right, give its rows in a file that is not compressed."
    )


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def open_stored(file: DataFile) -> io.BufferedReader:
    require_allowed(file.url)
    stream: io.BufferedReader[Any]
    if file.archive is not None:
        from mixtune_data.files.archives import open_member

        stream = io.BufferedReader(open_member(file.archive, file.member), _BUFFER_BYTES)
    elif file.is_on_web:
        from mixtune_data.files.web import WebFile

        stream = io.BufferedReader(WebFile(file.url, file.size), _BUFFER_BYTES)
    else:
        location = Location(file.url)
        stream = io.BufferedReader(
            _StoredFile(location, file), _BUFFER_BYTES if location.local else _BUCKET_BUFFER_BYTES
        )
    if file.size < _MAX_POINTER_BYTES and _LFS_POINTER.match(stream.peek()):
        stream.close()
        raise UserError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    return stream


def can_seek(file: DataFile) -> bool:
    """Some web servers can send a file only from its start."""
    if not file.is_on_web or file.archive:
        return True
    from mixtune_data.files.web import honours_ranges

    return honours_ranges(file.url)


@contextmanager
def open_plain(file: DataFile) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed if its name says so."""
    with open_stored(file) as stored:
        yield io.BufferedReader(_Decompressed(stored, file), _BUFFER_BYTES) if file.compression else stored


@contextmanager
def open_utf8(file: DataFile, encoding: str, offset: int = 0) -> Iterator[io.BufferedReader]:
    """The file's text as UTF-8, from `offset` in it. Bytes that `encoding` does not allow come as invalid UTF-8."""
    with open_plain(file) as stream:
        if not is_utf8(encoding):
            stream = io.BufferedReader(_Transcoded(stream, file, encoding), _BUFFER_BYTES)
        if stream.seekable():
            stream.seek(offset)
        else:
            while offset and (passed := len(stream.read(min(offset, 1 << 20)))):
                offset -= passed
        yield stream


def estimated_text_bytes(file: DataFile, encoding: str) -> float:
    """The length of `open_utf8`, judged from the file's first megabyte."""
    if not file.compression and is_utf8(encoding):
        return file.size
    head = file if file.archive else replace(file, size=min(file.size, 1 << 20))
    text_bytes = 0
    # The head of a compressed file ends in mid-stream. Real damage is reported when the file is read.
    with suppress(UserError), open_utf8(head, encoding) as stream:
        while block := stream.read(_BUFFER_BYTES):
            text_bytes += len(block)
    return text_bytes * file.size / max(head.size, 1)


class _StoredFile(io.RawIOBase):
    """A file on a disk or in a bucket, up to the size that it had when it was listed.

    In a bucket each read is a request, so reads start small after a seek, and grow while they follow each other.
    """

    def __init__(self, location: Location, file: DataFile) -> None:
        self._location, self._file, self._position = location, file, 0
        self._handle: BinaryIO | None = None
        self._run_start = 0
        self._read = self._read_once if location.local else retried(self._read_once)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) != self._position:
            self._position = self._run_start = position
        return position

    def _read_once(self, count: int) -> bytes:
        try:
            self._handle = self._handle or self._location.open_read()
            self._handle.seek(self._position)
            return self._handle.read(count)
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"{self._location} cannot be opened: {error.strerror or error}.") from None
        except OSError:
            self._handle = None  # A download that has broken stays broken.
            raise

    def readinto(self, buffer: Any) -> int:
        wanted = min(
            len(buffer), self._file.size - self._position, _FIRST_READ_BYTES + self._position - self._run_start
        )
        if wanted <= 0:
            return 0
        block = self._read(wanted)
        if not block:
            raise UserError(f"{self._file.name} has become shorter than the {self._file.size:,} bytes that it had.")
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.close()
        super().close()


class _Metered(io.RawIOBase):
    """Feeds a decompressor in small pieces, so that `taken` is close to what it has used."""

    def __init__(self, stored: io.BufferedReader) -> None:
        self._stored, self.taken = stored, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stored.readinto(memoryview(buffer)[:_BUFFER_BYTES])
        self.taken += count
        return count


class _Decompressed(io.RawIOBase):
    """A shuffle sweeps whole files, so speed counts: ISA-L is three times as fast as zlib."""

    def __init__(self, stored: io.BufferedReader, file: DataFile) -> None:
        self._file, self._source, self._given = file, _Metered(stored), 0
        opener: Any = igzip.open if file.compression == "gzip" else zstd.open
        self._stream = opener(self._source, "rb")
        # The head is unpacked ahead, so that a file that expands too far is refused before any row costs work.
        head = bytearray()
        while self._source.taken <= _HEAD_BYTES and (block := self._read(_BUFFER_BYTES)):
            head += block
        if head.count(b"\n") > _MAX_HEAD_LINES:
            raise UserError(
                f"{file.name} expands to millions of lines from its first {_HEAD_BYTES >> 10} kB, which real data does "
                "not. If that is right, give its rows in a file that is not compressed."
            )
        self._pending = memoryview(head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pending = self._pending or memoryview(self._read(len(buffer)))
        count = min(len(buffer), len(pending))
        buffer[:count], self._pending = pending[:count], pending[count:]
        return count

    def _read(self, count: int) -> bytes:
        try:
            block = cast(bytes, self._stream.read(count))
        except _DAMAGE as error:
            raise UserError(
                f"{self._file.name} is damaged, cut short or not {self._file.compression} ({error}). "
                "Copy or download it again."
            ) from None
        self._given += len(block)
        if self._given > max(ALWAYS_EXPANDABLE, MAX_EXPANSION * self._source.taken):
            raise expands_too_far(self._file)
        return block


class _Transcoded(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, file: DataFile, encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape", newline="")
        self._file, self._encoding = file, encoding
        self._pending = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._pending = self._pending or self._text.read(len(buffer)).encode(errors="surrogatepass")
        except UnicodeError as error:
            raise UserError(
                f"{self._file.name} is not {self._encoding} text ({error}). Set the source's encoding to the file's."
            ) from None
        block, self._pending = self._pending[: len(buffer)], self._pending[len(buffer) :]
        buffer[: len(block)] = block
        return len(block)
