"""A model's files as others may see them: with nothing of the client's rows, and nothing of this machine."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixtune.runs import base_model
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import HubSpec
from mixtune.spec.export import Quantize
from mixtune_trainers.export.card import CARD, Card, Published
from mixtune_trainers.export.configs import encoded
from mixtune_trainers.export.contents import BaseNeeds, Contents, Trained, adapter_contents, whole_contents
from mixtune_trainers.export.gguf.convert import converted
from mixtune_trainers.export.template import without_default_system
from mixtune_trainers.export.tokenizer import SENTENCEPIECE
from mixtune_trainers.export.weights import Files, write_files
from mixtune_trainers.models.structure import changes_its_weight

_PLACE = re.compile(r"(~|/[^/]+)/[^\n]*|(s3|gs|file|https?)://[^\n]*")
_IMPORTED = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+(\w+)", re.MULTILINE)


def write_published(
    trained: Trained,
    folder: Path,
    hub: HubSpec,
    summary: Summary | None,
    *,
    merge: bool,
    quantize: Quantize | None,
    on_progress: Callable[[], None],
) -> list[str]:
    """Returns what the user should know."""
    withheld = trained.tokenizer.system_prompt is not None and not hub.with_system_prompt
    trained, warnings, gguf = _without_system_prompt(trained) if withheld else trained, [], None
    if withheld:
        warnings.append(
            "The system prompt of your rows did not go up, so the model's users must send it. "
            "--with-system-prompt, or export.hub.with_system_prompt, puts it into the chat template."
        )
    if quantize:
        with converted(trained, quantize, on_progress) as (made, gguf):
            write_files(made.files, Location(folder))
        warnings += gguf.warnings
    contents = _contents(trained, merge=merge)
    card = Card(trained, contents, summary, gguf=gguf, published=Published(hub.repo, withheld))
    write_files({CARD: card.text().encode()} | _cleaned(trained.tokenizer.files | contents.files), Location(folder))
    return warnings


def _contents(trained: Trained, *, merge: bool) -> Contents:
    """An adapter only if anyone can put it on its base as the Hub has that."""
    model, layers = trained.spec.model, trained.tuning.adapted_layers
    if layers and not merge and base_model.on_hub(model) and not base_model.adapter_base(model):
        adapter = adapter_contents(trained, with_base=False)
        unmergeable = any(changes_its_weight(adapter.module.get_submodule(name)) for name in layers)
        if adapter.needs == BaseNeeds() or unmergeable:
            return adapter
    return whole_contents(trained)


def _without_system_prompt(trained: Trained) -> Trained:
    files = {
        name: without_default_system(content.decode()).encode() if name.endswith(".jinja") else content
        for name, content in trained.tokenizer.files.items()
    }
    return replace(trained, tokenizer=replace(trained.tokenizer, files=files, system_prompt=None))


def _cleaned(files: Files) -> Files:
    """Configs remember where they were loaded from, and a base's folder may hold its owner's other scripts."""
    small = {name: content for name, content in files.items() if isinstance(content, bytes)}
    configs = {name: _without_places(json.loads(small[name])) for name in small if name.endswith("config.json")}
    needed = {f"{name}.py" for config in configs.values() for name in re.findall(r'(\w+)\.\w+"', _auto_map(config))}
    while more := {f"{(a or b).decode()}.py" for n in needed for a, b in _IMPORTED.findall(small.get(n, b""))} - needed:
        needed |= more
    kept = {name: content for name, content in files.items() if name in needed or not name.endswith(".py")}
    kept.pop(SENTENCEPIECE, None)  # It names the files that it was trained on.
    return kept | {name: encoded(config) for name, config in configs.items()}


def _auto_map(config: dict[str, Any]) -> str:
    return json.dumps(config.get("auto_map"))


def _without_places(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_places(inner) for inner in value if not _is_place(inner)]
    if isinstance(value, dict):
        return {
            key: _without_places(inner)
            for key, inner in value.items()
            if key not in ("_name_or_path", "name_or_path") and not _is_place(inner)
        }
    return value


def _is_place(value: Any) -> bool:
    return isinstance(value, str) and _PLACE.fullmatch(value) is not None
