"""Rows that are tokenised already."""

from typing import Any

from mixtune_data.rows.columns import find_column
from mixtune_data.rows.content import TokenIds
from mixtune_data.rows.fields import Fields
from mixtune_data.rows.json_values import structured
from mixtune_data.rows.record import SkippedRowError

_NO_TARGET = -100
_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")


def has_targets(fields: Fields) -> bool:
    return any(find_column(name, fields.row) for name in ("labels", *_MASKS))


def token_ids(fields: Fields) -> TokenIds:
    """Padding, where `attention_mask` is 0, is left out."""
    ids = _numbers(fields.take("ids"), "input_ids")

    def beside(name: str) -> list[int] | None:
        if (column := find_column(name, fields.spare())) is None:
            return None
        if len(values := _numbers(fields.use(column), column)) != len(ids):
            raise _invalid(f"{column!r} has {len(values):,} values for {len(ids):,} tokens")
        return values

    trained = [True] * len(ids)
    if labels := beside("labels"):
        trained = _targets(ids, labels)
    for mask in filter(None, map(beside, _MASKS)):
        trained = [is_trained and bool(value) for is_trained, value in zip(trained, mask, strict=True)]
    kept = [index for index, seen in enumerate(beside("attention_mask") or [1] * len(ids)) if seen]
    return TokenIds([ids[index] for index in kept], [trained[index] for index in kept])


def _targets(ids: list[int], labels: list[int]) -> list[bool]:
    """A label stands at its own token, or at the one before."""
    for aligned in (labels, [_NO_TARGET, *labels[:-1]]):
        if all(label in (token, _NO_TARGET) for token, label in zip(ids, aligned, strict=True)):
            return [label != _NO_TARGET for label in aligned]
    raise _invalid(f"A label is neither its token's id nor {_NO_TARGET}")


def _numbers(value: Any, column: str) -> list[int]:
    values = structured(value)
    if not isinstance(values, list) or not all(isinstance(number, int) for number in values):
        raise _invalid(f"{column!r} is no list of whole numbers")
    return values


def _invalid(problem: str) -> SkippedRowError:
    return SkippedRowError("invalid_token_ids", f"{problem}.")
