"""Internal: reads a spec file, applies `--set`, and anchors its relative paths."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mixtune.errors import UserError
from mixtune.spec.document import parse_document
from mixtune.spec.job import JobSpec, parse_spec
from mixtune.spec.keys import with_values
from mixtune.spec.limits import MAX_BYTES
from mixtune.spec.sweep import swept_setting

_NOT_A_PATH = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://.*|job:.+|file-[0-9a-zA-Z]{16,}", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load_spec(
    path: str | os.PathLike[str], overrides: Iterable[str] = (), *, earlier: JobSpec | None = None
) -> JobSpec:
    """Reads a YAML or JSON spec. `overrides` are like `train.steps=5`. Relative paths start at the file."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the spec {path}: {error.strerror}.") from None
    return spec_from_bytes(content, os.path.abspath(path), overrides, earlier=earlier)


def spec_from_bytes(
    content: bytes, origin: str, overrides: Iterable[str] = (), *, earlier: JobSpec | None = None
) -> JobSpec:
    """As `load_spec`, for content that was read from the absolute path or URL `origin`."""
    try:
        settings = parse_document(content, yaml=not origin.lower().endswith(".json"))
        if isinstance(settings, dict):
            settings = with_values(settings, dict(map(parse_override, overrides)))
        spec = parse_spec(settings, earlier=earlier)
    except UserError as error:
        raise UserError(f"{origin}: {error.message}", error.param) from None
    folder = posixpath.dirname(origin)
    return spec.changed({key: _anchored(swept_setting(key), path, folder) for key, path in spec.paths().items()})


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise UserError(f"--set {override} should look like --set train.steps=5.")
    try:
        return key, parse_document(os.fsencode(text), yaml=True)
    except UserError as error:
        advice = " Put the value in quotes." if "not valid YAML" in error.message else ""
        raise UserError(f"--set {key}: {error.message}{advice}", key) from None


def _anchored(key: str, path: str, folder: str) -> str:
    if _NOT_A_PATH.fullmatch(path):
        return path
    joined = posixpath.join(folder, os.path.expanduser(path))
    may_be_hub_id = key in ("model.path", "model.tokenizer") and _HUB_ID.fullmatch(path) and not path.endswith(".model")
    if may_be_hub_id and not os.path.exists(joined):
        return path
    scheme, separator, rest = joined.rpartition("://")
    return scheme + separator + posixpath.normpath(rest)
