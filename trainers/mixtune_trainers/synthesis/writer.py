"""What synthesis needs of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Messages = list[dict[str, str]]


class Reply(NamedTuple):
    text: str
    """Without its reasoning. Empty if the request was too long, or refused."""
    is_whole: bool


class Writer(Protocol):
    at_once: int
    """How many passages or prompts make a part, which is what a kill can lose."""

    def replies(self, requests: Sequence[Messages], max_tokens: int, *, is_users_limit: bool = False) -> list[Reply]:
        """A limit that is not the user's own only keeps a small model from running on."""
