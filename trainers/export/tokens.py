"""The special tokens that a run trained with. They overrule whatever the base's configs say."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import local_copy


@dataclass(frozen=True)
class Tokens:
    stops: tuple[int, ...]
    """That ended the trained turns and texts."""
    special: frozenset[int]
    begin: int | None
    pad: int | None
    chat: bool
    """Whether there is a chat template."""

    def stops_with(self, known: Any) -> list[int]:
        """The base may know more tokens that end an answer; they stay if they still are special tokens."""
        kept = [token for token in (known if isinstance(known, list) else [known]) if token in self.special]
        return list(dict.fromkeys([*self.stops, *kept]))


def _stops(folder: RunFolder) -> tuple[int, ...]:
    from mixtune.data.prepare import load_plan

    return tuple(load_plan(folder).stop_token_ids)


def read_tokens(folder: RunFolder, *, trust_remote_code: bool) -> Tokens:
    saved = folder.data / "tokenizer"
    tokenizer = AutoTokenizer.from_pretrained(
        local_copy(saved, list(saved.files())), trust_remote_code=trust_remote_code
    )
    special = frozenset(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    return Tokens(
        _stops(folder), special, tokenizer.bos_token_id, tokenizer.pad_token_id, bool(tokenizer.chat_template)
    )
