"""Which files of a dataset belong to a split, by the naming rules of the Hugging Face Hub."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from mixtune.errors import UserError

T = TypeVar("T")

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NUMBERED_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")


class NoSuchSplitError(UserError):
    pass


def matches(name: str, pattern: str) -> bool:
    """Whether a relative path fits a glob, in which `*` stays inside one folder and `**` spans any number."""
    return _parts_match(name.split("/"), pattern.removeprefix("./").split("/"))


def _parts_match(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_parts_match(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatchcase(parts[0], pattern[0]) and _parts_match(parts[1:], pattern[1:])


def standard_split(split: str) -> str:
    """`validation` for `val` and `dev`, and so on; any other name as it is."""
    return next((name for name, keywords in _KEYWORDS.items() if split in keywords), split)


def chosen_split(splits: Mapping[str, T], wanted: str, place: str) -> T:
    """Another word for the same split, such as `dev` for `validation`, is taken only if the wanted one is missing."""
    standard = standard_split(wanted)
    for name in (wanted, standard, *(name for name in splits if standard_split(name) == standard)):
        if name in splits:
            return splits[name]
    raise NoSuchSplitError(f"{place} has no split {wanted}. Set the source's split to one of: {', '.join(splits)}.")


def are_splits(splits: Mapping[str, list[str]], names: Collection[str]) -> bool:
    """Whether every file has a split, or some differ in nothing else. A `staff-training.md` alone makes none."""
    if "train" not in splits:
        return False
    trained = set(map(_apart_from_split, splits["train"]))
    others = [name for split, files in splits.items() if split != "train" for name in files]
    return len(splits["train"]) + len(others) == len(names) or not trained.isdisjoint(map(_apart_from_split, others))


def _apart_from_split(name: str) -> tuple[str, ...]:
    words = re.split(r"[-._ 0-9/]+", name.lower())
    return tuple(word for word in words if standard_split(word) not in _KEYWORDS)


def group_by_split(names: Collection[str]) -> dict[str, list[str]]:
    """The files of each split that their paths name; nothing if none does."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if split := _split_of(name):
            groups.setdefault(split, []).append(name)
    return groups


def _split_of(name: str) -> str | None:
    *folders, base = name.split("/")
    if split := _named_split(folders):
        return split
    if (shard := _NUMBERED_SHARD.fullmatch(name)) and _named_split([shard[1]]):
        return standard_split(shard[1])  # `train_sft` is a split of its own
    return _named_split([base])


def _named_split(parts: Iterable[str]) -> str | None:
    words = (word for part in parts for word in re.split(r"[-._ 0-9]+", part.lower()))
    return next((split for split in map(standard_split, words) if split in _KEYWORDS), None)
