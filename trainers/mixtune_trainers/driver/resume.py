"""Decides whether a spec may continue the run in a folder, and with which settings."""

import json
from typing import Any

from pydantic import BaseModel

from mixtune.errors import UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.written import files_of
from mixtune.spec import JobSpec
from mixtune.spec.job import stored_spec
from mixtune.spec.keys import flatten, with_values
from mixtune_trainers.training.state import TrainerState

FORMAT_VERSION = 1
_FREE_SECTIONS = ("name", "priority", "compute", "checkpoints", "export", "trackers")
_LIMITS = ("epochs", "steps", "tokens")


class Origin(BaseModel):
    """`run.json`: what the run was started from. `spec.json` has what was made of it."""

    format_version: int = FORMAT_VERSION
    given: dict[str, Any] = {}
    """The settings that the user wrote."""
    model_fingerprint: str = ""


def read_origin(folder: RunFolder) -> Origin | None:
    if not folder.is_ours():
        return None
    origin = Origin.model_validate_json(folder.origin_file.read_bytes())
    if origin.format_version > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer mixtune (format {origin.format_version}). Upgrade mixtune.")
    return origin


def write_origin(folder: RunFolder, origin: Origin) -> None:
    if not folder.is_ours():
        files_of(folder).save()  # Empty. Without a list, this would be taken for a folder from before there were any.
    folder.origin_file.write_bytes(origin.model_dump_json(indent=2).encode() + b"\n")


def continued(given: JobSpec, stored: JobSpec, origin: Origin, state: TrainerState) -> JobSpec:
    """The stored spec, so that no default can change, with what may differ taken from `given`.

    `state` is that of the latest checkpoint. Raises `UserError` with every difference that forbids going on.
    """
    differences = _differences(given, stored, origin)
    # A run that was given no length keeps the one that was chosen for it.
    left_open = not any(getattr(spec.train, key) for spec in (given, stored_spec(origin.given)) for key in _LIMITS)
    limits = _limits(stored if left_open else given)
    if limits != _limits(stored):
        differences += _limit_differences(limits, stored, state)
    if differences:
        raise UserError(
            "This folder holds a run with other settings:\n  "
            + "\n  ".join(differences)
            + "\nOnly compute.* and checkpoints.* may change, and a finished run may be made longer. "
            "Put these back, or choose another --output."
        )
    now = given.model_dump(mode="json")
    values = {section: now[section] for section in _FREE_SECTIONS} | given.paths()
    if limits != _limits(stored):
        values |= {f"train.{key}": value for key, value in limits.items()}
    # A revision was pinned for one repository. A copy elsewhere is recognised by its content.
    first_paths, stored_paths, settings = stored_spec(origin.given).paths(), stored.paths(), flatten(now)
    for key, path in given.paths().items():
        if key.endswith(".path") and path not in (first_paths.get(key), stored_paths.get(key)):
            revision = key.removesuffix("path") + "revision"
            values[revision] = settings[revision]
    return stored_spec(with_values(stored.model_dump(mode="json"), values))


def _differences(given: JobSpec, stored: JobSpec, origin: Origin) -> list[str]:
    names, stored_names = ([source.name for source in spec.sources] for spec in (given, stored))
    if names != stored_names:
        return [f"sources: {', '.join(stored_names)} before, {', '.join(names)} now"]
    written, first = flatten(given.given()), flatten(origin.given)
    meant, chosen = flatten(given.model_dump(mode="json")), flatten(stored.model_dump(mode="json"))
    movable = given.paths().keys() & stored.paths().keys()
    return [
        f"{key}: {_shown(chosen.get(key))} before, {_shown(meant.get(key))} now"
        for key in {**written, **first}
        if written.get(key) != first.get(key)
        and meant.get(key) != chosen.get(key)
        and key.partition(".")[0] not in _FREE_SECTIONS
        and key.removeprefix("train.") not in _LIMITS
        and key not in movable
        and not (key.endswith(".revision") and written.get(key) is None)
    ]


def _limits(spec: JobSpec) -> dict[str, float | None]:
    limits = {key: getattr(spec.train, key) for key in _LIMITS}
    return limits if any(limits.values()) else {**limits, "epochs": 1.0}


def _limit_differences(limits: dict[str, float | None], stored: JobSpec, state: TrainerState) -> list[str]:
    before = _limits(stored)
    if state.stop_reason is None:
        return [
            f"train.{key}: {_shown(before[key])} before, {_shown(limits[key])} now, and the run has not finished"
            for key in _LIMITS
            if limits[key] != before[key]
        ]
    done = {"epochs": state.epochs, "steps": state.step, "tokens": state.tokens}
    return [
        f"train.{key}: {_shown(limit)} now, but the run has already trained {done[key]:g}"
        for key, limit in limits.items()
        if limit is not None and limit <= done[key]
    ]


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)[:200]
