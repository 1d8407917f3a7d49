"""Internal: folders as streams of tar bytes, made and read a piece at a time."""

import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from mixtune.runs.storage import Location

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PIECE_BYTES = 4 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


def pieces(file: Location) -> Iterator[bytes]:
    with file.open_read() as content:
        while piece := content.read(PIECE_BYTES):
            yield piece


def pack(folder: Location, sizes: Mapping[str, int]) -> Iterator[bytes]:
    """The files of `folder` that `sizes` names. `tarfile` can only push bytes, and a response has to pull them."""
    for name, size in sizes.items():
        yield _header(name, size)
        yield from pieces(folder / name)
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield _END


def packed_size(sizes: Mapping[str, int]) -> int:
    return sum(len(_header(name, size)) + size + -size % tarfile.BLOCKSIZE for name, size in sizes.items()) + len(_END)


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf()


class PieceReader(io.RawIOBase):
    """A file that reads from an iterator."""

    def __init__(self, source: Iterable[bytes]) -> None:
        self._source = filter(None, source)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        rest = self._rest or memoryview(next(self._source, b""))
        count = min(len(target), len(rest))
        target[:count], self._rest = rest[:count], rest[count:]
        return count
