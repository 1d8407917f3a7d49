"""Extracted text, by the hash of its file and of the extractors' versions."""

import functools
import hashlib
import json
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from mixtune.runs.base_model import service_id
from mixtune.runs.storage import Location
from mixtune_data.documents.document import Document, Original
from mixtune_data.documents.extractors import LIBRARIES
from mixtune_data.files.file import DataFile

_VERSION = 2


def entry_for(file: DataFile, original: Original) -> Location:
    """An upload's text lies beside it: there the check and the job share it, and it is deleted with the upload."""
    from huggingface_hub import constants

    digest = hashlib.sha256(f"{_versions()} {original.suffix} {original.encoding}\0".encode())
    digest.update(original.content)
    if service_id(file.url) and (upload := re.match(r".*?/(files/file|jobs/job)-\w+(?=/)", file.url)):
        folder = Location(upload[0]) / "extracted"
    else:
        folder = Location(Path(constants.HF_HOME, "mixtune", "documents"))
    return folder / f"{digest.hexdigest()[:32]}.json"


def load(entry: Location) -> Document | None:
    try:
        text, pages, unread_pages, fault = json.loads(entry.read_bytes())
    except (OSError, ValueError):
        return None
    return Document(text, pages, tuple(unread_pages), fault and tuple(fault))


def store(entry: Location, document: Document) -> None:
    """Where nothing can be written, documents are extracted each time."""
    with suppress(OSError):
        if folder := entry.parent.local:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        entry.write_bytes(json.dumps(document).encode())


@functools.cache
def _versions() -> str:
    return f"{_VERSION} {[*map(version, LIBRARIES)]}"
