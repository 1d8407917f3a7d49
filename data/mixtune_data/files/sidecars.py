"""The files that lie beside data without being data."""

import re

from mixtune_data.files.file import KINDS, DataFile

_CLUTTER = re.compile(r"(readme|licen[cs]e|changelog)(\.\w+)?|dataset_(infos?|dict)\.json|config\.json|_success")
_ABOUT_ROWS = re.compile(
    r"(.*[-_. ])?(manifest|meta|metadata|stats|statistics|schema|info|summary|config|croissant|datapackage)\.json"
)
_ABOUT_A_PROJECT = re.compile(
    r"(requirements.*|datasheet|data[-_ ]?card|dataset[-_ ]?card|contributing|citation|notice|authors|manifest"
    r"|(md5|sha\d+|check)sums?)\.(txt|md)"
)


def without_clutter(files: list[DataFile]) -> list[DataFile]:
    """Among documents, a README in a folder below is a chapter, and `license.pdf` is one of them."""
    visible = [file for file in files if not any(part.startswith((".", "~$", "__")) for part in file.name.split("/"))]
    rest = [file for file in visible if not is_clutter(file)]
    if not all(file.is_prose for file in rest if file.suffix in KINDS):
        return rest
    named = (file for file in visible if is_clutter(file) and file.suffix in KINDS)
    return rest + [file for file in named if file.kind == "extracted" or (file.is_prose and "/" in file.name)]


def is_clutter(file: DataFile) -> bool:
    return _is_named(file, _CLUTTER)


def without_sidecars(files: list[DataFile]) -> list[DataFile]:
    """A text about a project is left out only beside rows. Among other documents it is one of them."""
    rest = [file for file in files if not _is_named(file, _ABOUT_ROWS) or file.size > 64 << 10] or files
    if all(file.is_prose for file in rest):
        return rest
    return [file for file in rest if not _is_named(file, _ABOUT_A_PROJECT)]


def _is_named(file: DataFile, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(file.name.rpartition("/")[2].lower()))
