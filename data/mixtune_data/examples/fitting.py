"""Fits a row's tokens into `max_length`: by splitting, by cutting either end, or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mixtune.spec import SourceSpec
from mixtune_data.examples.branches import branched
from mixtune_data.examples.codec import MaskedIds
from mixtune_data.examples.turns import Measure, latest_turns, split_at_turns
from mixtune_data.rows.content import Conversation, Preference, Shape, is_plain
from mixtune_data.rows.pairs import tie
from mixtune_data.rows.record import SkippedRowError


@dataclass(frozen=True)
class Recipe:
    """The settings that decide a row's examples."""

    source: SourceSpec
    max_length: int
    piece_length: int
    """The most tokens of plain text: less than `max_length` if that grew for a chat, or in a small step."""
    version: int = 2
    """The plan's `format_version`."""
    screened: bool = False
    """Whether keys and personal details are looked for. A stored stream that began without goes on without."""


class Fitted(NamedTuple):
    tokens: MaskedIds
    branches: Sequence[int] = ()
    good: bool = True


@dataclass
class Fitter:
    """Of one row. Notes what it had to do."""

    recipe: Recipe
    prefix_ids: tuple[int, ...]
    measure: Measure
    notes: set[str] = field(default_factory=set)
    tokens_cut: int = 0

    def examples(self, shapes: Sequence[Shape], wholes: Sequence[list[MaskedIds]]) -> list[Fitted]:
        """`wholes` has the tokens of each side of each shape. Raises `SkippedRowError` if nothing is left."""
        examples, errors = list[Fitted](), []
        for shape, own in zip(shapes, wholes, strict=True):
            try:
                examples += (
                    [self._preference(shape, own)] if isinstance(shape, Preference) else self._pieces(shape, own[0])
                )
            except SkippedRowError as error:
                errors.append(error)
        if not examples:
            raise errors[0]
        if errors:
            self.notes.add("answers_left_out")
        return examples

    def _pieces(self, shape: Shape, whole: MaskedIds) -> list[Fitted]:
        recipe, plain, total = self.recipe, is_plain(shape), len(whole.ids)
        overflow = recipe.source.overflow or ("split" if plain else "truncate")
        length = recipe.piece_length if plain and (overflow == "split" or recipe.version > 1) else recipe.max_length
        parts, lost = [whole], False
        if total > length and isinstance(shape, Conversation) and recipe.source.overflow is None and recipe.version > 1:
            parts, lost = split_at_turns(shape, total, length, self.measure)
        fitted = [self._fit(part, length, overflow, has_answer=not plain) for part in parts]
        if not any(fitted):
            raise _no_pieces(total, length, overflow)
        if lost or not all(fitted):
            self.notes.add("answers_left_out")
        if total > length and (overflow == "split" or any(len(part.ids) <= length for part in parts)):
            self.notes.add("split")
        return [Fitted(piece) for pieces in fitted for piece in pieces]

    def _preference(self, shape: Preference, wholes: list[MaskedIds]) -> Fitted:
        """`max_length` holds for the prompt with each answer, and both answers keep the same prompt."""
        length, overflow = self.recipe.max_length, self.recipe.source.overflow
        total = max(len(whole.ids) for whole in wholes)
        chats = [side for side in shape.sides if isinstance(side, Conversation)]
        if total > length and chats and overflow in (None, "split"):
            wholes = latest_turns(chats, length, self.measure)
            self.notes.add("cut")
            self.tokens_cut += total - max(len(whole.ids) for whole in wholes)
        overflow = "truncate" if overflow in (None, "split") else overflow
        sides = []
        for whole in wholes:
            own = length - (total - len(whole.ids)) if overflow == "truncate_left" and total > length else length
            sides += self._fit(whole, own, overflow, has_answer=True) if own > 1 else []
        if len(sides) < len(wholes) or (packed := branched(sides)) is None:
            raise _no_pieces(total, length, overflow)
        if len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids):
            raise tie()
        return Fitted(*packed, shape.good)

    def _fit(self, whole: MaskedIds, length: int, overflow: str, *, has_answer: bool) -> list[MaskedIds]:
        prefix = len(self.prefix_ids) * whole.starts_with(self.prefix_ids)
        pieces = _cut(whole, length, overflow, self.recipe.source.overlap, prefix)
        if pieces and len(whole.ids) > length and overflow != "split":
            self.tokens_cut += len(whole.ids) - length
            ends_early = overflow == "truncate" and has_answer and whole.trained[length:].any()
            self.notes |= {"cut", "answer_cut"} if ends_early else {"cut"}
        return pieces


def _cut(row: MaskedIds, length: int, overflow: str, overlap: float, prefix: int) -> list[MaskedIds]:
    """The pieces that have something to train. The row's first `prefix` tokens (its BOS) start each of them."""
    total = len(row.ids)
    prefix = min(prefix, length - 1)
    if total <= length or overflow == "truncate":
        starts = [prefix]
    elif overflow == "truncate_left":
        starts = [total - (length - prefix)]
    elif overflow == "split":
        starts = _split_starts(total, length, overlap, prefix)
    else:
        starts = []
    pieces = [_piece(row, prefix, start, length) for start in starts]
    return [piece for piece in pieces if piece.trained.any()]


def _split_starts(total: int, length: int, overlap: float, prefix: int) -> list[int]:
    """Nothing predicts a piece's first token. So without a BOS, pieces share one token, and each is still trained."""
    body = length - prefix
    shared = max(round(overlap * length), 0 if prefix else 1)
    stride = max(body - shared, 1)
    return list(range(prefix, total - body + stride, stride))


def _piece(row: MaskedIds, prefix: int, start: int, length: int) -> MaskedIds:
    body = slice(start, start + length - prefix)
    if start == prefix:
        ids, trained = row.ids[:length], row.trained[:length].copy()
    else:
        ids = np.concatenate([row.ids[:prefix], row.ids[body]])
        trained = np.concatenate([row.trained[:prefix], row.trained[body]])
    trained[: max(prefix, 1)] = False
    return MaskedIds(ids, trained)


def _no_pieces(total: int, length: int, overflow: str) -> SkippedRowError:
    if total <= length:
        return SkippedRowError("no_targets", "The row has no token to predict.")
    if overflow == "drop":
        detail = f"The row has {total:,} tokens, more than train.max_length ({length:,}), and overflow is drop."
        return SkippedRowError("too_long", detail)
    return SkippedRowError(
        "no_targets",
        f"The row has {total:,} tokens, and its question alone fills train.max_length ({length:,}). Shorten it, or "
        "raise that limit as far as the model and the memory allow.",
    )
