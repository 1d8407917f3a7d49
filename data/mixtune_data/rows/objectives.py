"""What a row's flags say of it, and what the source's objective then makes of it."""

from typing import Any

from mixtune.spec import SourceSpec
from mixtune_data.rows import conversations
from mixtune_data.rows.columns import ROLES, as_yaml, plain_name
from mixtune_data.rows.content import Conversation, Passage, Preference, Shape
from mixtune_data.rows.fields import Fields
from mixtune_data.rows.flags import Verdict, flag_kind, refuse_media, verdict_of
from mixtune_data.rows.json_values import as_text
from mixtune_data.rows.record import Row, SkippedRowError
from mixtune_data.rows.where import decides_on

_ANSWER_NAMES = {*ROLES["answer"], *ROLES["class"], *ROLES["topic"]}


def row_verdict(shape: Shape, fields: Fields) -> bool | None:
    """Whether the row's spare keys call its answer good or bad. Raises if they forbid training it, or may."""
    source, spare = fields.source, fields.spare()
    if not spare:
        return None
    answer = next((name for name in fields.row if name in fields.used and plain_name(name) in _ANSWER_NAMES), None)
    has_answer = not isinstance(shape, Passage) or bool(shape.answer_start or answer)
    if has_answer:
        refuse_media(spare)
    verdicts: dict[str, Verdict | None] = {}
    for name, (key, value) in _flags(spare, fields).items():
        if name not in fields.roles.candidates["label"] and _is_about_else(key, value, shape, answer, fields):
            continue
        try:
            verdicts[name] = verdict_of(key, value, source)
        except SkippedRowError:
            if has_answer and not source.replay and not decides_on(source.where, name):  # a corpus is full of scores
                raise
        if verdicts.get(name) == "omit" and not (plain_name(key) == "split" and decides_on(source.where, name)):
            undo = f"To train it all the same, set `ignore: [{as_yaml(key)}]` in the source."
            raise SkippedRowError("marked", f"{name!r} marks the row as not to be trained. {undo}")
    fields.used |= {name for name, verdict in verdicts.items() if verdict}
    for name, value in spare.items():
        if isinstance(value, dict) and all(f"{name}.{key}" in fields.used for key in value):
            fields.used.add(name)
    return False if "bad" in verdicts.values() else True if "good" in verdicts.values() else None


def _flags(spare: Row, fields: Fields) -> dict[str, tuple[str, Any]]:
    """The keys that may be flags, also those inside an object such as `metadata`, by their paths."""
    flags: dict[str, tuple[str, Any]] = {}
    for name, value in spare.items():
        if name in fields.roles.candidates["label"]:
            flags[name] = (fields.source.columns.label or name, value)
        elif isinstance(value, dict):
            inner = fields.keys.without_ignored(value)
            flags |= {f"{name}.{key}": (key, one) for key, one in inner.items() if flag_kind(key)}
        elif flag_kind(name):
            flags[name] = (name, value)
    return flags


def _is_about_else(key: str, value: Any, shape: Shape, answer: str | None, fields: Fields) -> bool:
    """Whether the key is a pair's other side or its score, or the class of a text."""
    if flag_kind(key) in ("train", "omit", "split"):
        return False
    if isinstance(shape, Preference) or any(
        flag_kind(name) in ("good", "bad") for name in fields.used if plain_name(name) not in _ANSWER_NAMES
    ):
        return True
    if plain_name(key) != "label" or fields.source.objective == "kto":
        return False
    if answer is None:
        return shape.format == "label" or (isinstance(shape, Passage) and not shape.answer_start)
    return (
        shape.format == "label"
        or plain_name(answer) not in ROLES["answer"]
        or as_text(value) == as_text(fields.row[answer])
    )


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
