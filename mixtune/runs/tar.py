"""Reads a tar archive as it arrives. `tarfile` takes a cut or damaged header for the archive's end; this does not."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

_MAX_HEADER_BYTES = 64 << 10
_END_MARK_BYTES = 2 * tarfile.BLOCKSIZE


def members(pieces: Iterable[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member, with its content if it is a plain file. Raises `tarfile.TarError`, at the latest after the last."""
    source = _Source(pieces)
    with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 20, tarinfo=_PlainMember) as archive:
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            yield member, archive.extractfile(member) if member.isreg() else None
        end = archive.offset
    while source.read(1 << 20) and source.content_end <= end:
        pass
    if source.content_end > end or source.size < end + _END_MARK_BYTES:
        raise tarfile.ReadError(f"it is cut short or damaged at byte {end:,}")


class _Source(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")
        self.size = self.content_end = 0
        """How many bytes have come, and how many up to the last that is not zero."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            piece = next(self._pieces, b"")
            if content := len(piece.rstrip(b"\0")):
                self.content_end = self.size + content
            self._rest, self.size = memoryview(piece), self.size + len(piece)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class _PlainMember(tarfile.TarInfo):
    """Refuses the headers that `tarfile` would read into memory whole, however long they claim to be."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type == tarfile.GNUTYPE_SPARSE or (not self.isreg() and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("it has a sparse file or an oversized header")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]
