"""mixtune deletes and overwrites only what it wrote. A list says which files those are.

A file is listed before it is written, so that what a crash leaves is known, and gets a digest once it is whole, so
that a user's later edit is known too.
"""

import glob
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import BaseModel, ValidationError

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import ADAPTER_CONFIG, CONFIG, sampled_digest
from mixtune.runs.storage import Location

DATA = (
    "data/plan.json",
    "data/tokenizer/*",
    *(f"data/sources/[0-9]*/{part}.{kind}" for part in ("train", "eval", "repeats") for kind in ("tokens", "index")),
)
REPORT = ("report.html", "predictions.jsonl")
MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "mixtune.json", "README.md"),
    *("adapter_model.safetensors", "model.safetensors", "model-?????-of-?????.safetensors"),
    *("*.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
"""What decides which model a folder is."""
GGUF_FILES = ("model-*.gguf", "Modelfile", "README.md")

_CARRIED_OVER = (
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("additional_chat_templates/*.jinja", "*processor_config.json"),
    *("modeling_*.py", "configuration_*.py", "tokenization_*.py"),
)
_UPDATED_IN_PLACE = "data/plan.json"
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


class _ListFile(BaseModel):
    written_by: Literal["mixtune"]
    files: dict[str, str | None]
    """Digests by relative path. An entry without one is a glob."""


class FileList:
    """The files that mixtune wrote below `root`, kept in `file`."""

    def __init__(self, root: Location, file: Location, assumed: Iterable[str] = ()) -> None:
        """`assumed` are globs: while there is no list, the files that match them now are ours."""
        self._root, self._file = root, file
        stored = _read(file)
        self._files = stored.files if stored else self._digests(assumed)

    @property
    def parts(self) -> set[str]:
        """The names directly below the root that are listed, with the list's own if there is one."""
        own = {self._file.name} if _read(self._file) else set()
        return own | {name.partition("/")[0] for name in self._files}

    def discard(self) -> None:
        """Deletes our own files, and the list."""
        if _read(self._file):
            self._delete(self.parts)
            _delete_partial_files(self._root)
            self._file.delete()

    def foreign(self, globs: Iterable[str]) -> list[str]:
        """The files that match, and that someone else wrote or changed."""
        return [name for name in self._matching(globs) if not self._is_ours(name)]

    def require_free(self, globs: Iterable[str]) -> None:
        if foreign := self.foreign(globs):
            raise in_the_way(self._root, foreign)

    def remove(self, *parts: str) -> None:
        """Deletes our own files at or below these relative paths."""
        if listed := self._delete(parts):
            for name in listed:
                del self._files[name]
            self.save()

    def _delete(self, parts: Collection[str]) -> list[str]:
        listed = [name for name in self._files if any(f"{name}/".startswith(f"{part}/") for part in parts)]
        globs = [name if self._files[name] is None else glob.escape(name) for name in listed]
        for name in self._matching(globs):
            if self._is_ours(name):
                (self._root / name).delete()
        for part in parts:
            tidy(self._root / part)
        return listed

    @contextmanager
    def replacing(self, globs: Iterable[str]) -> Iterator[None]:
        """The block writes files that match `globs`, in place of all our own in the same top-level folders.

        If it fails, none of them is left.
        """
        globs = set(globs)
        parts = {pattern.partition("/")[0] for pattern in globs}
        self.require_free(globs)
        self.remove(*parts)
        self._files |= dict.fromkeys(sorted(globs))
        self.save()
        try:
            yield
            digests = self._digests(globs)
        except BaseException:
            with suppress(OSError):
                self.remove(*parts)
            raise
        self._files = {name: digest for name, digest in self._files.items() if name not in globs} | digests
        self.save()

    def rewrite(self, name: str, content: bytes) -> None:
        """Replaces one file of our own, and leaves those beside it."""
        self.require_free([glob.escape(name)])
        self._files[name] = None
        self.save()
        (self._root / name).write_bytes(content)
        self._files[name] = self._digest(name)
        self.save()

    def save(self) -> None:
        self._file.write_bytes(_ListFile(written_by="mixtune", files=self._files).model_dump_json(indent=1).encode())

    def _digests(self, globs: Iterable[str]) -> dict[str, str | None]:
        return {name: self._digest(name) for name in self._matching(globs)}

    def _digest(self, name: str) -> str | None:
        return None if name == _UPDATED_IN_PLACE else sampled_digest(self._root / name)

    def _is_ours(self, name: str) -> bool:
        if digest := self._files.get(name):
            return digest == self._digest(name)
        return name in self._files or any(fnmatchcase(name, one) for one, known in self._files.items() if not known)

    def _matching(self, globs: Iterable[str]) -> list[str]:
        globs, found = set(globs), []
        for top in sorted({pattern.partition("/")[0] for pattern in globs}):
            place = self._root / top
            found += [top] if place.is_file() else [f"{top}/{name}" for name in place.files()]
        wild = [pattern for pattern in globs if glob.has_magic(pattern)]
        return [name for name in found if name in globs or any(fnmatchcase(name, pattern) for pattern in wild)]


def files_of(folder: RunFolder) -> FileList:
    """A run folder from before there was a list is taken to hold what a run wrote then."""
    assumed: list[str] = []
    if not folder.written_file.exists() and folder.is_ours():
        assumed += ["staged/*", *DATA]
        for export in filter(_is_early_export, (folder.model, folder.merged)):
            assumed += [*REPORT, *(f"{export.name}/{name}" for name in (*MODEL_FILES, *_CARRIED_OVER))]
    return FileList(folder.location, folder.written_file, assumed)


def _is_early_export(place: Location) -> bool:
    """It has our model card, or was cut off before the card and the config that follows it."""
    if (card := place / "README.md").is_file():
        return b"\ntags: [mixtune]\n" in card.read_bytes(0, 1 << 16)
    return place.exists() and not any((place / name).exists() for name in (CONFIG, ADAPTER_CONFIG))


def replacing(folder: RunFolder, globs: Iterable[str]) -> AbstractContextManager[None]:
    return files_of(folder).replacing(globs)


def forget_start(folder: RunFolder) -> None:
    """Removes what a start left that saved no step."""
    if foreign := folder.foreign_files():
        raise in_the_way(folder.location, foreign)
    folder.spec_file.delete()
    folder.summary_file.delete()
    files_of(folder).remove("data")


def forget_ending(folder: RunFolder) -> None:
    """Removes what says how the run ended, since it goes on."""
    files_of(folder).remove(*REPORT)
    if folder.summary_file.name not in folder.foreign_files():
        folder.summary_file.delete()


def in_the_way(root: Location, names: list[str]) -> UserError:
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return UserError(
        f"mixtune would overwrite {shown} in {root}, which it did not write, or which was changed since. "
        "Move that elsewhere, then run the same command again."
    )


def tidy(place: Location) -> None:
    """Removes what killed writers left in a folder, and the folders in it that are empty, itself included."""
    if place.local is None:
        if not place.is_file() and not place.files():
            place.delete()
    elif place.local.is_dir() and not place.local.is_symlink():
        _delete_partial_files(place)
        for child in place.local.iterdir():
            tidy(Location(child))
        with suppress(OSError):
            place.local.rmdir()


def _delete_partial_files(place: Location) -> None:
    for child in place.local.iterdir() if place.local else ():
        if _PARTIAL.fullmatch(child.name):
            child.unlink(missing_ok=True)


def _read(file: Location) -> _ListFile | None:
    try:
        return _ListFile.model_validate_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValidationError):
        return None
