"""Runs that came by `ray job submit --working-dir`.

Ray unpacks that folder into a temporary one, whose path differs between nodes and submissions, and which it deletes
when it likes. So what the spec reads there is copied into the run folder, and the run reads the copy.
"""

import glob
import os
from pathlib import Path

from mixtune.errors import UserError
from mixtune.runs import written
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec
from mixtune_data.files.splits import matches

_UNPACKED = "/runtime_resources/working_dir_files/"


def check_places(spec: JobSpec, folder: RunFolder) -> None:
    if folder.location.local and _UNPACKED in os.path.realpath(folder.location.local):
        raise UserError(
            "--output is inside Ray's temporary working folder, which other nodes do not share and Ray deletes. "
            "Give a bucket (s3://...), or the absolute path of a volume that every node mounts."
        )
    for key, path in _temporary(spec).items():
        if not _files(path)[1]:
            as_sent = path.partition(_UNPACKED)[2].partition("/")[2]
            raise UserError(
                f"{key}: {as_sent} is not in the folder that Ray uploaded. Ray leaves out what .gitignore and "
                ".rayignore name: submit with RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1, or put the file in a bucket.",
                key,
            )


def staged(spec: JobSpec, folder: RunFolder, *, new: bool) -> JobSpec:
    """The spec with lasting copies in place of temporary files. A run that goes on has had their content checked."""
    copies: dict[str, Location] = {}
    places, stale = {}, new
    for key, path in _temporary(spec).items():
        root, sizes = _files(path)
        copy = folder.staged / key.replace("[", "-").replace("]", "")
        copies |= {f"{folder.staged.name}/{copy.name}/{name}": Location(root / name) for name in sizes}
        stale = stale or copy.files() != sizes
        places[key] = str(copy) + path.removeprefix(str(root))
    if copies and stale:
        with written.replacing(folder, map(glob.escape, copies)):
            for name, original in copies.items():
                original.copy_to(folder.location / name)
    return spec.changed(places) if places else spec


def _temporary(spec: JobSpec) -> dict[str, str]:
    return {key: path for key, path in spec.paths().items() if path.startswith("/") and _UNPACKED in path}


def _files(path: str) -> tuple[Path, dict[str, int]]:
    """The folder that holds what a file, folder or glob names, and those files' sizes by their paths from there."""
    place = Path(path)
    if place.is_file():
        return place.parent, {place.name: place.stat().st_size}
    root = next(folder for folder in (place, *place.parents) if folder.is_dir())
    pattern = str(place.relative_to(root))
    return root, {
        name: size for name, size in Location(root).files().items() if root == place or matches(name, pattern)
    }
