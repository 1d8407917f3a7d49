"""From a window of raw rows to its examples: the whole work of one tokenising task."""

import functools
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.chat import ChatTemplate
from mixtune_data.examples.codec import ESCAPE, Codec, Marked, TokenizerFacts, Tokens
from mixtune_data.examples.pieces import fit
from mixtune_data.examples.table import ENTRY, TOKEN, ExampleTable, pack
from mixtune_data.examples.tally import Case, Tally
from mixtune_data.rows.messages import Message
from mixtune_data.rows.reading import parse_row
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.shapes import Conversation, Passage, Shape, shape_of
from mixtune_data.rows.windows import RawRow

UNUSED_COLUMN = "unused_column:"


@dataclass(frozen=True)
class Recipe:
    """The settings that decide a row's examples."""

    source: SourceSpec
    max_length: int
    piece_length: int
    """What plain text is split into: `max_length`, or less for replay in small steps."""
    version: int = 2
    """The plan's `format_version`."""


class Encoded(NamedTuple):
    table: ExampleTable
    tally: Tally


class _Draft(NamedTuple):
    """A row that is ready for the tokenizer."""

    case: Case
    shape: Shape
    marked: Marked
    hashes: tuple[int, int]
    notes: list[str]


class Encoder:
    def __init__(self, backend: bytes, facts: TokenizerFacts) -> None:
        self.backend = backend
        """The tokenizer, as `tokenizer.json` holds it."""
        self.facts = facts

    @functools.cached_property
    def codec(self) -> Codec:
        return Codec(self.backend, self.facts)

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.codec)

    def encode(self, rows: Sequence[RawRow], recipe: Recipe) -> Encoded:
        tally, drafts = Tally(rows_read=len(rows)), []
        for row in rows:
            try:
                drafts.append(self._draft(row, recipe.source))
            except SkippedRowError as skipped:
                tally.skip(skipped.reason, Case(row.file, row.line, skipped.detail))
        tokens, entries, start = [np.empty(0, TOKEN)], [], 0
        for draft, whole in zip(drafts, self.codec.encode([draft.marked for draft in drafts]), strict=True):
            for number, piece in enumerate(self._pieces(draft, whole, recipe, tally)):
                length, targets = len(piece.ids), np.count_nonzero(piece.trained)
                entries.append((start, *draft.hashes, length, targets, draft.case.file, draft.case.line, number))
                tokens.append(pack(*piece))
                start += length
        return Encoded(ExampleTable(np.concatenate(tokens), np.array(entries, ENTRY)), tally)

    def _draft(self, row: RawRow, source: SourceSpec) -> _Draft:
        shape, unused = shape_of(parse_row(row.content, source), source, has_template=self.facts.has_template)
        notes = [UNUSED_COLUMN + column for column in unused]
        try:
            hashes = row_hashes(shape)
        except UnicodeEncodeError:
            detail = "The text holds half of a character, such as \\ud83d alone. It was probably cut in mid-emoji."
            raise SkippedRowError("invalid_text", detail) from None
        if isinstance(shape, Conversation):
            text, spans, remarks = self.chat.render(shape)
            marked, notes = Marked(text, spans), notes + remarks
        else:
            marked = self._passage(shape)
        if ESCAPE in marked.text:
            notes.append("control_text")
        marked = Marked(marked.text, None) if source.train_on == "all" else marked
        return _Draft(Case(row.file, row.line), shape, marked, hashes, notes)

    def _passage(self, passage: Passage) -> Marked:
        def escaped(end: int) -> str:
            parts, at = [], 0
            for low, high in (*passage.literals, (end, end)):
                low, high = min(low, end), min(high, end)
                parts += [self.codec.escape(passage.text[at:low]), passage.text[low:high]]
                at = high
            return "".join(parts)

        text = escaped(len(passage.text))
        return Marked(text, [(len(escaped(passage.answer_start)), len(text))] if passage.answer_start else None)

    def _pieces(self, draft: _Draft, whole: Tokens, recipe: Recipe, tally: Tally) -> list[Tokens]:
        source, shape = recipe.source, draft.shape
        whole = self._framed(whole, source) if isinstance(shape, Passage) else whole
        is_plain = isinstance(shape, Passage) and not shape.answer_start
        overflow = source.overflow or ("split" if is_plain else "truncate")
        length = recipe.piece_length if is_plain and overflow == "split" else recipe.max_length
        total, prefix = len(whole.ids), len(self.facts.prefix_ids) * self._has_prefix(whole)
        pieces = fit(whole, length, overflow, source.overlap, prefix)
        tally.lengths[1 << (total - 1).bit_length()] += 1
        if not pieces:
            reason, detail = _why_no_pieces(total, length, overflow)
            tally.skip(reason, draft.case._replace(detail=detail))
            return []
        tally.formats[shape.format] += 1
        is_lossy = self.facts.unknown_id is not None and self.facts.unknown_id in whole.ids
        notes = draft.notes + ["unknown_characters"] * is_lossy
        if total > length and overflow == "split":
            notes = [*notes, "split"]
        elif total > length:
            tally.tokens_cut += total - length
            ends_early = overflow == "truncate" and not is_plain and whole.trained[length:].any()
            notes = [*notes, "cut", *["answer_cut"] * bool(ends_early)]
        for note in notes:
            tally.note(note, draft.case)
        return pieces

    def _has_prefix(self, tokens: Tokens) -> bool:
        prefix = self.facts.prefix_ids
        return not prefix or tuple(tokens.ids[: len(prefix)].tolist()) == prefix

    def _framed(self, tokens: Tokens, source: SourceSpec) -> Tokens:
        """With the tokenizer's BOS and a trained EOS, unless the source's `template` has written them."""
        before = () if self._has_prefix(tokens) else self.facts.prefix_ids
        after: tuple[int, ...] = ()
        if source.eos:
            if (eos := self.facts.eos_id) is None:
                raise UserError("The tokenizer has no end token to close a text with. Set `eos: false` in the source.")
            after = () if tokens.ids[-1:].tolist() == [eos] else (eos,)
        ids = np.concatenate([np.array(before, np.int32), tokens.ids, np.array(after, np.int32)])
        return Tokens(ids, np.concatenate([np.zeros(len(before), bool), tokens.trained, np.ones(len(after), bool)]))


def _why_no_pieces(total: int, length: int, overflow: str) -> tuple[str, str]:
    if total <= length:
        return "no_targets", "The row has no token to predict."
    if overflow == "drop":
        return (
            "too_long",
            f"The row has {total:,} tokens, more than train.max_length ({length:,}), and overflow is drop.",
        )
    advice = "Raise it, or set `overflow: truncate_left`." if overflow == "truncate" else "Raise it."
    return (
        "no_targets",
        f"The row has {total:,} tokens, and cut to train.max_length ({length:,}) it has no answer left. {advice}",
    )


def row_hashes(shape: Shape) -> tuple[int, int]:
    """The hash of all that precedes the row's last answer (of plain text: all of it), and the hash of the whole row.

    Stored runs name their held-out rows by the first, so it must never change.
    """
    if isinstance(shape, Passage):
        question, rest = (
            shape.text[: shape.answer_start or None].strip(),
            shape.text[shape.answer_start :] * bool(shape.answer_start),
        )
    else:
        last = max(index for index, message in enumerate(shape.messages) if message.is_answer)
        question, rest = _spelled(shape.messages[:last]), _spelled(shape.messages[last:])
        rest += json.dumps(shape.tools, ensure_ascii=False) if shape.tools else ""
    digest = hashlib.blake2b(unicodedata.normalize("NFC", question).encode(), digest_size=8)
    key = digest.digest()
    digest.update(rest.encode())
    return int.from_bytes(key, "little"), int.from_bytes(digest.digest(), "little")


def _spelled(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        parts += [message.role, message.content.strip(), message.reasoning, message.name or ""]
        parts += [json.dumps([call.name, call.arguments, call.id], ensure_ascii=False) for call in message.calls]
    return "\0".join(parts)
