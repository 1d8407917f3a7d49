"""Internal: unpacks a download, so that its folder is whole or absent, and nothing of anyone else's is touched."""

import shutil
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mixtune.client.archive import PIECE_BYTES
from mixtune.client.connection import ServiceError
from mixtune.errors import UserError
from mixtune.runs import tar

_STAGING = ".mixtune-download"
_MARK = "mixtune is downloading into this folder, and removes it afterwards.\n"


def require_free(target: Path) -> None:
    """What a killed download left there does not count."""
    if target.exists() and (not target.is_dir() or not all(map(_is_staging, target.iterdir()))):
        raise UserError(f"{target} already exists and is not an empty folder. Name another one.")


def unpack(content: Iterable[bytes], target: Path) -> None:
    is_new = not target.exists()
    # A folder that exists may be a mount point or a shell's working folder, so it is filled and not replaced.
    with _staging(target.with_name(f".{target.name}{_STAGING}") if is_new else target / _STAGING) as files:
        try:
            for member, source in tar.members(content):
                if source:
                    file = files / tarfile.data_filter(member, str(files)).name  # It refuses a name that leads outside.
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("wb") as copy:
                        shutil.copyfileobj(source, copy, PIECE_BYTES)
        except tarfile.TarError as error:
            raise ServiceError(
                f"The download is cut short or damaged ({error}). Nothing was kept; try again."
            ) from None
        require_free(target)
        if not target.exists():
            files.rename(target)
            return
        for entry in list(files.iterdir()):
            entry.rename(target / entry.name)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    if folder.exists() and not _is_staging(folder):
        raise UserError(f"{folder} is in the way, and mixtune did not write it. Move it, or name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mark").write_text(_MARK)
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another download is writing to {folder}. Let it finish, or name another folder.") from None
    with lock:
        try:
            shutil.rmtree(folder / "files", ignore_errors=True)
            (folder / "files").mkdir()
            yield folder / "files"
        finally:
            shutil.rmtree(folder / "files", ignore_errors=True)  # First, so that the mark outlives it.
            shutil.rmtree(folder, ignore_errors=True)


def _is_staging(folder: Path) -> bool:
    if folder.name.endswith(_STAGING) and not folder.is_symlink():
        with suppress(OSError):
            # A full disk can leave it without the mark's text, and then it holds no byte at all.
            is_void = all(entry.name == "mark" and not entry.stat().st_size for entry in folder.iterdir())
            return is_void or (folder / "mark").read_bytes() == _MARK.encode()
    return False
