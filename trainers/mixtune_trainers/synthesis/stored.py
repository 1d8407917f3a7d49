"""A run folder's `synthesized/`.

N-NAME.jsonl    a source's written rows. A person may edit them before training
N-NAME.json     what they were written from, and how many were dropped
parts/*.json    what the model wrote, by passage or prompt, so that none is written twice
"""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from pydantic import BaseModel, TypeAdapter, ValidationError

from mixtune.client.archive import pieces
from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_trainers.synthesis.questions import Outcome

_PART = TypeAdapter(dict[str, Outcome])


class Receipt(BaseModel):
    key: str
    """Of the material and the settings."""
    digest: str
    """Of the file as mixtune wrote it."""
    rows: int
    dropped: Counter[str]


class Parts:
    def __init__(self, folder: RunFolder) -> None:
        self._place = folder.synthesized / "parts"

    def last_keys(self) -> set[str]:
        return {name.removesuffix(".json") for name in self._place.files()}

    def load(self) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        for name in self._place.files():
            with suppress(ValidationError):
                outcomes |= _PART.validate_json((self._place / name).read_bytes())
        return outcomes

    def add(self, outcomes: dict[str, Outcome]) -> None:
        (self._place / f"{next(reversed(outcomes))}.json").write_bytes(_PART.dump_json(outcomes))


class RowsFile:
    def __init__(self, folder: RunFolder, index: int, name: str) -> None:
        self.file = folder.synthesized_rows(index, name)
        self._receipt = Location(self.file.url.removesuffix("l"))

    def current(self, key: str) -> Receipt | None:
        """If the file is there for this material. Raises if it is of other material, and holds a person's work."""
        if not self.file.exists():
            return None
        receipt = self._read_receipt()
        if receipt and receipt.key == key:
            return receipt
        if receipt is None or _digest(self.file) != receipt.digest:
            raise UserError(
                f"{self.file} was edited, and the source or its synthesize settings have changed since. "
                "Move the file elsewhere: it can be a source of its own."
            )
        return None

    def write(self, key: str, lines: Iterable[str], dropped: Counter[str]) -> Receipt:
        """The receipt comes first, and the old file goes before it, so that a kill leaves no file without one."""
        with tempfile.NamedTemporaryFile(prefix="mixtune-") as draft:
            rows = sum(bool(draft.write(line.encode(errors="replace"))) for line in lines)
            draft.flush()
            receipt = Receipt(key=key, digest=_digest(Location(draft.name)), rows=rows, dropped=dropped)
            self.file.delete()
            self._receipt.write_bytes(receipt.model_dump_json(indent=1).encode())
            Location(draft.name).copy_to(self.file)
        return receipt

    def _read_receipt(self) -> Receipt | None:
        try:
            return Receipt.model_validate_json(self._receipt.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None


def _digest(file: Location) -> str:
    digest = hashlib.sha256()
    for piece in pieces(file):
        digest.update(piece)
    return digest.hexdigest()
