"""The special tokens that a run trained with. They overrule whatever the base's configs say."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import local_copy
from mixtune_data.store import load_plan


@dataclass(frozen=True)
class Tokens:
    stops: tuple[int, ...]
    """The token that ended what was trained, then those at which the base stopped."""
    special: frozenset[int]
    begin: int | None
    pad: int | None
    chat: bool
    """Whether there is a chat template."""

    def stops_with(self, known: Any) -> list[int]:
        """The trained one first. The others stay only if they are special tokens, or answers would end at a word."""
        others = [*self.stops[1:], *(known if isinstance(known, list) else [known])]
        return list(dict.fromkeys([*self.stops[:1], *(token for token in others if token in self.special)]))


def read_tokens(folder: RunFolder, *, trust_remote_code: bool) -> Tokens:
    saved = folder.data / "tokenizer"
    tokenizer = AutoTokenizer.from_pretrained(
        local_copy(saved, list(saved.files())), trust_remote_code=trust_remote_code
    )
    special = frozenset(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    stops = tuple(load_plan(folder).stop_token_ids)
    return Tokens(stops, special, tokenizer.bos_token_id, tokenizer.pad_token_id, bool(tokenizer.chat_template))
