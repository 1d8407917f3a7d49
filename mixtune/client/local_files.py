"""Internal: which of a spec's paths are on this machine, and what each becomes as an upload."""

import glob
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mixtune.client.archive import PieceReader, pack
from mixtune.errors import UserError
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec, JobSpec


def local_paths(spec: JobSpec | EvaluationSpec) -> dict[str, str]:
    """By key. A file that is still growing has to be read where it is."""
    sources = spec.sources if isinstance(spec, JobSpec) else []
    growing = {f"sources[{index}].path" for index, source in enumerate(sources) if source.wait_for_rows}
    return {
        key: path
        for key, path in spec.paths().items()
        if key not in growing and (os.path.exists(path) or glob.glob(path, recursive=True))
    }


@contextmanager
def open_upload(path: str) -> Iterator[tuple[str, BinaryIO]]:
    """A name and content. A folder, or the files of a glob, travel as one tar archive."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as content:
                yield os.path.basename(path), content
        else:
            folder, sizes = _members(path)
            yield f"{folder.name}.tar", io.BufferedReader(PieceReader(pack(Location(folder), sizes)))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def _members(path: str) -> tuple[Path, dict[str, int]]:
    # As in a shell, hidden files such as .git stay behind.
    matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    below = (found for match in matches for found in glob.glob(f"{glob.escape(match)}/**", recursive=True))
    files = sorted({os.path.abspath(file) for file in (*matches, *below) if os.path.isfile(file)})
    if not files:
        raise UserError(f"There is no file at {path}.")
    folder = os.path.abspath(path) if os.path.isdir(path) else os.path.commonpath(map(os.path.dirname, files))
    return Path(folder), {os.path.relpath(file, folder): os.path.getsize(file) for file in files}
