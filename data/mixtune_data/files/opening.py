"""Opens a file wherever it is: as stored, decompressed, or as UTF-8 from a given offset."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from mixtune.errors import UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location, retried
from mixtune_data.files.file import DataFile

MAX_EXPANSION = 500
"""Text shrinks 3 to 50 times. A file that grows more than this, and past `ALWAYS_EXPANDABLE`, is refused."""
ALWAYS_EXPANDABLE = 64 << 20
_BUFFER_BYTES = 64 << 10
_BUCKET_BUFFER_BYTES = 4 << 20


def expansion_limit(file: DataFile) -> int:
    return max(ALWAYS_EXPANDABLE, MAX_EXPANSION * file.size)


def expands_too_far(file: DataFile) -> UserError:
    return UserError(
        f"{file.name} expands to more than {MAX_EXPANSION} times its size, which real data does not. "
        "If that is right, give its rows in a file that is not compressed."
    )


def open_stored(file: DataFile) -> io.BufferedReader:
    require_allowed(file.url)
    if file.url.startswith(("http://", "https://", "hf://")):
        from mixtune_data.files.web import WebFile

        return io.BufferedReader(WebFile(file.url, file.size), _BUFFER_BYTES)
    location = Location(file.url)
    return io.BufferedReader(_StoredFile(location, file), _BUFFER_BYTES if location.local else _BUCKET_BUFFER_BYTES)


@contextmanager
def open_plain(file: DataFile) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed if its name says so."""
    with open_stored(file) as stored:
        yield io.BufferedReader(_Decompressed(stored, file), _BUFFER_BYTES) if file.compression else stored


@contextmanager
def open_utf8(file: DataFile, encoding: str, offset: int = 0) -> Iterator[io.BufferedReader]:
    """The file's text as UTF-8, from `offset` in it. Bytes that `encoding` does not allow come as invalid UTF-8."""
    with open_plain(file) as stream:
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            stream = io.BufferedReader(_Transcoded(stream, file, encoding), _BUFFER_BYTES)
        if stream.seekable():
            stream.seek(offset)
        else:
            while offset and (passed := len(stream.read(min(offset, 1 << 20)))):
                offset -= passed
        yield stream


def estimated_text_bytes(file: DataFile, encoding: str) -> float:
    """The length of `open_utf8`, judged from the file's first megabyte."""
    head = DataFile(file.url, file.name, min(file.size, 1 << 20))
    text_bytes = 0
    # The head of a compressed file ends in mid-stream. Real damage is reported when the file is read.
    with suppress(UserError), open_utf8(head, encoding) as stream:
        while block := stream.read(_BUFFER_BYTES):
            text_bytes += len(block)
    return text_bytes * file.size / max(head.size, 1)


class _StoredFile(io.RawIOBase):
    """A file on a disk or in a bucket, up to the size that it had when it was listed."""

    def __init__(self, location: Location, file: DataFile) -> None:
        self._file, self._position = file, 0
        self._handle: BinaryIO = io.BytesIO()
        try:
            self._handle = location.open_read()
        except (FileNotFoundError, PermissionError) as error:
            raise UserError(f"{location} cannot be opened: {error.strerror or error}.") from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    @retried
    def _read(self, count: int) -> bytes:
        self._handle.seek(self._position)
        return self._handle.read(count)

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._file.size - self._position)
        if wanted <= 0:
            return 0
        block = self._read(wanted)
        if not block:
            raise UserError(f"{self._file.name} has become shorter than the {self._file.size:,} bytes that it had.")
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        self._handle.close()
        super().close()


class _Decompressed(io.RawIOBase):
    """pyarrow's decompressors read every frame of a file, and unlike zstandard's they notice one that is cut short."""

    def __init__(self, stored: io.BufferedReader, file: DataFile) -> None:
        import pyarrow

        self._stream = pyarrow.CompressedInputStream(stored, file.compression)
        self._file, self._room = file, expansion_limit(file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = cast(bytes, self._stream.read(len(buffer)))
        except OSError as error:
            if type(error) is not OSError:
                raise
            raise UserError(
                f"{self._file.name} is damaged, cut short or not {self._file.compression} ({error}). "
                "Copy or download it again."
            ) from None
        self._room -= len(block)
        if self._room < 0:
            raise expands_too_far(self._file)
        buffer[: len(block)] = block
        return len(block)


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
