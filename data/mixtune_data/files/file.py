"""One file of a source, and what its name says about it."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

Kind = Literal["json", "table", "workbook", "parquet", "arrow", "document", "extracted"]

KINDS: dict[str, Kind] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".xlsx": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "document",
    ".md": "document",
    ".markdown": "document",
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".rtf", ".pptx", ".ppt", ".odp", ".epub"), "extracted"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "extracted"),
}
ARCHIVES = (".zip", ".tar", ".tgz")
READER_VERSION = 3
ClassNames = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
"""For each column of class numbers, its path in the row and the names."""
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".tgz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


@dataclass(frozen=True)
class DataFile:
    url: str
    name: str
    """The path below the source's folder. Messages show this, since a URL may carry a signature."""
    size: int
    """Bytes as stored. Nothing past them is read, so a file may grow during a run."""
    digest: str = ""
    class_names: ClassNames = ()
    """From the dataset's card."""
    reader_version: int = 1
    """A stored run reads its files as it began to. Version 2 names classes, and splits a text at its separators.
    Version 3 reads the documents in a folder."""
    archive: "DataFile | None" = None
    """The one that holds it, under the path `member`. Then `url` is the archive's."""
    member: str = ""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.name.lower()).suffix)

    @property
    def suffix(self) -> str:
        """The suffix that names the format, such as `.jsonl` in `00.jsonl.zst`."""
        path = PurePosixPath(self.name.lower())
        return PurePosixPath(path.stem).suffix if self.compression and path.suffix != ".tgz" else path.suffix

    @property
    def is_on_web(self) -> bool:
        return self.url.startswith(("http://", "https://", "hf://"))

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.suffix, "json")

    @property
    def is_prose(self) -> bool:
        return self.kind in ("document", "extracted")


def has_lines(name: str) -> bool:
    """Whether a line's number tells a reader where to look."""
    return DataFile("", name, 0).kind != "extracted"
