"""What a row's flags say of it, and what the source's objective then makes of it."""

from contextlib import suppress
from typing import Any

from mixtune.spec import SourceSpec
from mixtune_data.rows import conversations
from mixtune_data.rows.columns import ROLES, as_yaml, plain_name
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape
from mixtune_data.rows.fields import Fields
from mixtune_data.rows.flags import Verdict, flag_kind, refuse_media, verdict_of
from mixtune_data.rows.json_values import as_text
from mixtune_data.rows.record import Row, SkippedRowError

_ANSWER_NAMES = {*ROLES["answer"], *ROLES["class"], *ROLES["topic"]}


def row_verdict(shape: Shape, fields: Fields) -> bool | None:
    """Whether the row's spare keys call its answer good or bad. Raises if they forbid training it, or may."""
    source, spare = fields.source, fields.spare()
    answer = next((name for name in fields.row if name in fields.used and plain_name(name) in _ANSWER_NAMES), None)
    has_answer = not isinstance(shape, Passage) or bool(shape.answer_start or answer)
    if has_answer:
        refuse_media(spare)
    is_classified = plain_name(answer or "") in (*ROLES["class"], *ROLES["topic"]) or shape.format == "label"
    verdicts: dict[str, Verdict | None] = {}
    for name, (key, value) in _flags(spare, fields).items():
        kind = flag_kind(key)
        is_class = is_classified or not has_answer or (answer and as_text(value) == as_text(fields.row[answer]))
        if name not in fields.roles.candidates["label"] and (
            (plain_name(key) == "label" and is_class)
            or (isinstance(shape, Preference) and kind not in ("train", "omit", "split"))
        ):
            continue
        if has_answer and not source.replay:
            verdicts[name] = verdict_of(key, value, source)
        else:  # a corpus is full of scores
            with suppress(SkippedRowError):
                verdicts[name] = verdict_of(key, value, source)
    for name, verdict in verdicts.items():
        if verdict == "omit":
            undo = f"To train it all the same, set `ignore: [{as_yaml(name.rpartition('.')[2])}]` in the source."
            raise SkippedRowError("marked", f"{name!r} marks the row as not to be trained. {undo}")
    fields.used |= {name for name, verdict in verdicts.items() if verdict}
    return False if "bad" in verdicts.values() else True if "good" in verdicts.values() else None


def _flags(spare: Row, fields: Fields) -> dict[str, tuple[str, Any]]:
    """The keys that may be flags, also those inside an object such as `metadata`, by their paths."""
    flags: dict[str, tuple[str, Any]] = {}
    for name, value in spare.items():
        if isinstance(value, dict):
            inner = {key: one for key, one in value.items() if plain_name(key) not in fields.keys.ignored}
            flags |= {f"{name}.{key}": (key, one) for key, one in inner.items() if flag_kind(key)}
        elif name in fields.roles.candidates["label"]:
            flags[name] = (fields.source.columns.label or name, value)
        elif flag_kind(name):
            flags[name] = (name, value)
    return flags


def for_objective(shape: Shape, good: bool | None, source: SourceSpec) -> list[Shape]:
    """With no objective given, each row has the one that its shape shows."""
    objective = "sft" if source.train_on == "all" else source.objective
    if isinstance(shape, Preference):
        if objective == "kto":
            return [Preference(shape.sides[:1]), Preference(shape.sides[1:], good=False)]
        return [shape.sides[0] if objective == "sft" else shape]
    if objective == "dpo":
        detail = "The row is no pair of answers. Name both in the source: `columns: {chosen: NAME, rejected: NAME}`."
        raise SkippedRowError("not_a_pair", detail)
    if good is not None and objective != "sft" and not source.replay:
        if isinstance(shape, Conversation):
            return [Preference((conversations.last_answer_only(shape),), good)]
        if isinstance(shape, Passage) and shape.answer_start:
            return [Preference((shape,), good)]
    if objective == "kto":
        detail = "Nothing says whether the row has a good or a bad answer. If a column does, name it in the source:"
        raise SkippedRowError("unrated", f"{detail} `columns: {{label: NAME}}`.")
    if good is False:
        raise SkippedRowError(
            "bad_answer", "The answer is marked as bad, and supervised training learns only good ones."
        )
    return [
        conversations.last_answer_only(shape)
        if isinstance(shape, Conversation) and source.train_on == "last"
        else shape
    ]
