"""The base model's own answers that training changed most, for the report."""

from pydantic import BaseModel, TypeAdapter

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location


class Change(BaseModel):
    prompt: str
    base: str
    tuned: str


_CHANGES = TypeAdapter(list[Change])


def _file(folder: RunFolder, step: int) -> Location:
    return folder.location / "self_replay" / f"changes-{step}.json"


def write_changes(folder: RunFolder, step: int, changes: list[Change]) -> None:
    _file(folder, step).write_bytes(_CHANGES.dump_json(changes))


def read_changes(folder: RunFolder, step: int) -> list[Change]:
    return _CHANGES.validate_json(_file(folder, step).read_bytes()) if _file(folder, step).exists() else []
