"""From a window of raw rows to its examples: the whole work of one tokenising task."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.admission import admitted
from mixtune_data.examples.chat import ChatTemplate
from mixtune_data.examples.codec import ESCAPE, Codec, Marked, MaskedIds, TokenizerFacts
from mixtune_data.examples.fitting import Fitted, Fitter, Recipe
from mixtune_data.examples.hashes import group_key, row_hashes
from mixtune_data.examples.table import ENTRY, TOKEN, ExampleTable, pack
from mixtune_data.examples.tally import RowCase, Tally
from mixtune_data.examples.turns import by_reasoned_exchange
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape, TokenIds, is_plain
from mixtune_data.rows.record import SkippedRowError
from mixtune_data.rows.shapes import RowContent
from mixtune_data.rows.windows import RawRow

__all__ = ["Encoded", "Encoder", "Recipe"]


class Encoded(NamedTuple):
    table: ExampleTable
    tally: Tally
    kept: list[int]
    """The places, among the rows that were given, of those that have examples."""


@dataclass
class _Draft:
    """A row on its way through the tokenizer."""

    case: RowCase
    content: RowContent
    hashes: tuple[int, int]
    shapes: list[Shape] = field(default_factory=list)
    texts: list[Marked] = field(default_factory=list)
    """One for each side of each shape."""
    notes: set[str] = field(default_factory=set)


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
        tally, drafts, kept = Tally(rows_read=len(rows)), {}, []
        for index, row in enumerate(rows):
            try:
                drafts[index] = self._draft(row, recipe, tally)
            except SkippedRowError as skipped:
                place = "" if row.line else f"At byte {row.offset:,}: "
                tally.skip(skipped.reason, RowCase(row.file, row.line, place + skipped.detail))
        encoded = iter(self.codec.encode([text for draft in drafts.values() for text in draft.texts]))
        tokens, entries, start = [np.empty(0, TOKEN)], [], 0
        for index, draft in drafts.items():
            wholes = [[next(encoded) for _ in _sides(shape)] for shape in draft.shapes]
            if examples := self._examples(draft, wholes, recipe, tally):
                kept.append(index)
            for number, example in enumerate(examples):
                length, targets = len(example.tokens.ids), np.count_nonzero(example.tokens.trained)
                entries.append((start, *draft.hashes, length, targets, draft.case.file, draft.case.line, number))
                tokens.append(pack(*example.tokens, example.branches, good=example.good))
                start += length
        return Encoded(ExampleTable(np.concatenate(tokens), np.array(entries, ENTRY)), tally, kept)

    def _draft(self, row: RawRow, recipe: Recipe, tally: Tally) -> _Draft:
        content = admitted(row, recipe, tally, has_template=self.facts.has_template)
        try:
            draft = _Draft(RowCase(row.file, row.line), content, row_hashes(content.shapes))
            if (column := recipe.source.group_by) and content.group:
                draft.hashes = group_key(column, content.group), draft.hashes[1]
            elif column:
                draft.notes.add("no_group")
        except UnicodeEncodeError:
            detail = "The text holds half of a character, such as \\ud83d alone. It was probably cut in mid-emoji."
            raise SkippedRowError("invalid_text", detail) from None
        draft.notes |= {"json_answer"} if content.holds_json else set()
        draft.shapes = [part for shape in content.shapes for part in self._parts(shape, recipe)]
        draft.texts = [self._marked(side, recipe, draft.notes) for shape in draft.shapes for side in _sides(shape)]
        return draft

    def _parts(self, shape: Shape, recipe: Recipe) -> Sequence[Shape]:
        may_split = recipe.version > 1 and recipe.source.train_on == "answers"
        if may_split and isinstance(shape, Conversation) and self.chat.drops_earlier_reasoning:
            return by_reasoned_exchange(shape)
        return [shape]

    def _marked(self, shape: Passage | Conversation, recipe: Recipe, notes: set[str]) -> Marked:
        if isinstance(shape, Conversation):
            text, spans, remarks = self.chat.render(shape, recipe.version)
            marked = Marked(text, spans)
            notes.update(remarks)
        else:
            marked = self.passage(shape)
        if ESCAPE in marked.text:
            notes.add("control_text")
        return Marked(marked.text, None) if recipe.source.train_on == "all" else marked

    def passage(self, passage: Passage) -> Marked:
        def escaped(end: int) -> str:
            parts, at = [], 0
            for low, high in (*passage.literals, (end, end)):
                low, high = min(low, end), min(high, end)
                parts += [self.codec.escape(passage.text[at:low]), passage.text[low:high]]
                at = high
            return "".join(parts)

        text = escaped(len(passage.text))
        return Marked(text, [(len(escaped(passage.answer_start)), len(text))] if passage.answer_start else None)

    def _examples(self, draft: _Draft, encoded: list[list[MaskedIds]], recipe: Recipe, tally: Tally) -> list[Fitted]:
        fitter = Fitter(recipe, self.facts.prefix_ids, lambda part: self._tokens(part, recipe), draft.notes)
        try:
            wholes = [self._wholes(shape, own, recipe.source) for shape, own in zip(draft.shapes, encoded, strict=True)]
            tally.measure(max(len(whole.ids) for own in wholes for whole in own), is_plain=is_plain(draft.shapes[0]))
            examples = fitter.examples(draft.shapes, wholes)
        except SkippedRowError as skipped:
            tally.skip(skipped.reason, draft.case._replace(detail=skipped.detail))
            return []
        if self.facts.unknown_id is not None and any(self.facts.unknown_id in one.tokens.ids for one in examples):
            draft.notes.add("unknown_characters")
        tally.keep(draft.content, sorted(draft.notes), draft.case)
        tally.tokens_cut += fitter.tokens_cut
        for tokens, branches, good in examples:
            if branches:
                tally.answers.count([int(part.sum()) for part in np.split(tokens.trained, branches)[1:]], good=good)
        return examples

    def _wholes(self, shape: Shape, encoded: list[MaskedIds], source: SourceSpec) -> list[MaskedIds]:
        if isinstance(shape, TokenIds):
            if strange := [token for token in shape.ids if not 0 <= token < self.codec.size]:
                detail = (
                    f"The tokenizer has no id {strange[0]}. Give the rows as text, or tokenise them for this model."
                )
                raise SkippedRowError("invalid_token_ids", detail)
            trained = np.array(shape.trained, bool) | (source.train_on == "all")
            return [MaskedIds(np.array(shape.ids, np.int32), trained)]
        return [self._framed(one, source) for one in encoded] if isinstance(_sides(shape)[0], Passage) else encoded

    def _tokens(self, part: Conversation, recipe: Recipe) -> MaskedIds:
        return self.codec.encode([self._marked(part, recipe, set())])[0]

    def _framed(self, tokens: MaskedIds, source: SourceSpec) -> MaskedIds:
        """With the tokenizer's BOS and a trained EOS, unless the source's `template` has written them."""
        before = () if tokens.starts_with(self.facts.prefix_ids) else self.facts.prefix_ids
        after: tuple[int, ...] = ()
        if source.eos:
            if (eos := self.facts.eos_id) is None:
                raise UserError("The tokenizer has no end token to close a text with. Set `eos: false` in the source.")
            after = () if tokens.ids[-1:].tolist() == [eos] else (eos,)
        ids = np.concatenate([np.array(before, np.int32), tokens.ids, np.array(after, np.int32)])
        return MaskedIds(ids, np.concatenate([np.zeros(len(before), bool), tokens.trained, np.ones(len(after), bool)]))


def _sides(shape: Shape) -> Sequence[Passage | Conversation]:
    """The texts that go through the tokenizer."""
    return shape.sides if isinstance(shape, Preference) else () if isinstance(shape, TokenIds) else (shape,)
