"""The tokenizer that a run trained with. Its special tokens overrule whatever the base's configs say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from mixtune.runs import base_model
from mixtune.runs.confinement import require_allowed
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import local_copy
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec
from mixtune_data.plan import DataPlan
from mixtune_trainers.export.template import default_system, with_default_system

SENTENCEPIECE = "tokenizer.model"


@dataclass(frozen=True)
class TrainedTokenizer:
    files: dict[str, bytes]
    stops: tuple[int, ...]
    """The token that ended what was trained, then those at which the base stopped."""
    trained_stops: frozenset[int]
    special: frozenset[int]
    begin: int | None
    pad: int | None
    new_ids: tuple[int, ...]
    """Of `model.new_tokens`."""
    chat: bool
    """Whether there is a chat template."""
    system_prompt: str | None
    """The template's default, from this run or an earlier one."""

    def stops_with(self, known: Any) -> list[int]:
        """The trained one first. The others stay only if they are special tokens, or answers would end at a word."""
        others = [*self.stops[1:], *(known if isinstance(known, list) else [known])]
        return list(dict.fromkeys([*self.stops[:1], *(token for token in others if token in self.special)]))


def read_tokenizer(folder: RunFolder, plan: DataPlan) -> TrainedTokenizer:
    saved, model = folder.data / "tokenizer", plan.spec.model
    names = list(saved.files())
    copy = local_copy(saved, names)
    tokenizer = AutoTokenizer.from_pretrained(copy, trust_remote_code=model.trust_remote_code)
    files = {name: (copy / name).read_bytes() for name in names}
    for name in names:
        if plan.system_prompt and name.endswith(".jinja"):
            files[name] = with_default_system(files[name].decode(), plan.system_prompt, tokenizer).encode()
    stops = tuple(plan.stop_token_ids)
    return TrainedTokenizer(
        files=files,
        stops=stops,
        trained_stops=frozenset(stops[:1]) | frozenset(stops).difference(plan.tokenizer.model_stop_ids),
        special=frozenset(index for index, token in tokenizer.added_tokens_decoder.items() if token.special),
        begin=tokenizer.bos_token_id,
        pad=tokenizer.pad_token_id,
        new_ids=tuple(tokenizer.convert_tokens_to_ids(list(model.new_tokens))),
        chat=bool(tokenizer.chat_template),
        system_prompt=default_system(files.get("chat_template.jinja", b"").decode()),
    )


def sentencepiece_file(model: ModelSpec) -> Path | None:
    """transformers no longer saves it. Without it llama.cpp's converter fails, or gives every piece the same score."""
    if model.tokenizer and model.tokenizer.lower().endswith((".model", ".json")):
        require_allowed(str(file := Location(model.tokenizer)), "model.tokenizer")
        return local_copy(file.parent, [file.name]) / file.name if file.name.endswith(".model") else None
    owner = ModelSpec(path=model.tokenizer) if model.tokenizer else model
    for candidate in filter(None, (owner, base_model.adapter_base(owner))):
        if (found := base_model.fetch(candidate, weights=False) / SENTENCEPIECE).exists():
            return found
    return None
