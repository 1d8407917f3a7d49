"""One file of a source, and what its name says about it."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

Kind = Literal["json", "table", "workbook", "parquet", "arrow", "document"]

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
}
READER_VERSION = 2
ClassNames = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
"""For each column of class numbers, its path in the row and the names."""
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}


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
    """A stored run reads its files as it began to. Version 2 names classes, and splits a text at its separators."""

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.name.lower()).suffix)

    @property
    def suffix(self) -> str:
        """The suffix that names the format, such as `.jsonl` in `00.jsonl.zst`."""
        path = PurePosixPath(self.name.lower())
        return PurePosixPath(path.stem).suffix if self.compression else path.suffix

    @property
    def is_on_web(self) -> bool:
        return self.url.startswith(("http://", "https://", "hf://"))

    @property
    def kind(self) -> Kind:
        return KINDS.get(self.suffix, "json")
