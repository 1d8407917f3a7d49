"""Internal: reads a spec file, applies `--set`, and anchors its relative paths."""

import json
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mixtune.errors import UserError
from mixtune.spec.job import JobSpec, parse_spec
from mixtune.spec.keys import with_values

_NOT_A_PATH = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://.*|job:.+|file-[0-9a-zA-Z]{16,}", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INVISIBLE = {
    "\t": " Indent with spaces, not tabs.",
    "\u00a0": " The text has no-break spaces, as after copying from a web page: replace them with plain ones.",
}


def load_spec(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> JobSpec:
    """Reads a YAML or JSON spec. `overrides` are like `train.steps=5`. Relative paths start at the file."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the spec {path}: {error.strerror}.") from None
    return spec_from_bytes(content, os.path.abspath(path), overrides)


def spec_from_bytes(content: bytes, origin: str, overrides: Iterable[str] = ()) -> JobSpec:
    """As `load_spec`, for content that was read from the absolute path or URL `origin`."""
    try:
        settings = _parse(content.decode("utf-8-sig"), as_json=origin.lower().endswith(".json"))
        if isinstance(settings, dict):
            settings = with_values(settings, dict(map(parse_override, overrides)))
        spec = parse_spec(settings)
    except UnicodeDecodeError:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except UserError as error:
        raise UserError(f"{origin}: {error.message}", error.param) from None
    folder = posixpath.dirname(origin)
    return spec.changed({key: _anchored(key, path, folder) for key, path in spec.paths().items()})


def _parse(text: str, *, as_json: bool) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique) if as_json else YAML(typ="safe", pure=True).load(text)
    except json.JSONDecodeError as error:
        raise UserError(f"line {error.lineno} is not valid JSON: {error.msg}.") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hints = (hint for character, hint in _INVISIBLE.items() if character in text)
        raise UserError(f"line {mark.line + 1} is not valid YAML: {error.problem}.{''.join(hints)}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"cannot be parsed: {str(error).splitlines()[0]}.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise UserError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--set {override} should look like --set train.steps=5.")
    try:
        return key.strip(), _parse(text, as_json=False)
    except UserError as error:
        raise UserError(f"--set {override}: {error.message} Put the value in quotes.", key) from None


def _anchored(key: str, path: str, folder: str) -> str:
    if _NOT_A_PATH.fullmatch(path):
        return path
    joined = posixpath.join(folder, os.path.expanduser(path))
    may_be_hub_id = key in ("model.path", "model.tokenizer") and _HUB_ID.fullmatch(path) and not path.endswith(".model")
    if may_be_hub_id and not os.path.exists(joined):
        return path
    scheme, separator, rest = joined.rpartition("://")
    return scheme + separator + posixpath.normpath(rest)
