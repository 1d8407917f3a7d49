"""Keys that say whether to train a row, a message or a part, and whether an answer is good."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

from mixtune.spec import SourceSpec
from mixtune_data.rows.columns import as_yaml, columns_setting, plain_name
from mixtune_data.rows.json_values import as_text, is_blank
from mixtune_data.rows.record import UNCLEAR_FLAG, SkippedRowError

Verdict = Literal["train", "omit", "good", "bad"]
_Kind = Literal["train", "omit", "good", "bad", "remark", "rating", "named", "split", "unknown"]

_WORDS: dict[_Kind, set[str]] = {
    "omit": {"skip", "skipped", "ignore", "ignored", "exclude", "excluded", "masked", "deleted", "discard", "drop"}
    | {"omit", "remove", "removed", "disabled", "flagged"},
    "train": {"train", "trained", "trainable", "training", "loss", "weight", "learn", "include", "included", "keep"}
    | {"supervise", "supervised", "enabled", "usable"},
    "bad": {"bad", "wrong", "incorrect", "reject", "rejected", "down", "downvote", "downvoted", "dislike", "disliked"},
    "rating": {"rating", "score", "reward", "stars"},
    "good": {"thumbs", "thumb", "good", "correct", "approved", "accepted", "helpful", "liked", "desirable", "kto"}
    | {"preferred", "chosen", "upvote", "upvoted", "like", "vote", "valid", "verified", "passed", "success", "ok"},
    # These hold a verdict in some files, and a class or a comment in others.
    "remark": {"label", "feedback", "status", "verdict", "quality", "preference", "approval", "correctness"},
    "split": {"split"},
}
_NEGATIONS = {"no", "not", "non", "dont", "never"}
_FILLERS = {"is", "was", "has", "should", "do", "to", "for", "on", "in", "from", "use", "compute", "calculate", "this"}
_FILLERS |= {"row", "sample", "example", "turn", "step", "message", "answer", "response", "user", "human", "review"}
_FILLERS |= {"flag", "tag", "scale", "up", "overall", "sft", "mask"}
_KNOWN = set().union(*_WORDS.values(), _NEGATIONS, _FILLERS)
_TELLING = {"loss", "train", "trainable", "training", "mask", "masked", "skip", "ignore", "exclude", "thumbs", "rating"}
_TELLING |= {"verdict", "approved", "feedback", "helpful"}
_OPPOSITES: dict[_Kind, _Kind] = {"train": "omit", "omit": "train", "good": "bad", "bad": "good"}

_TRUTHS = dict.fromkeys(("true", "yes", "y", "1", "1_0"), True) | dict.fromkeys(("false", "no", "n", "0", "0_0"), False)
_GOOD = {"up", "thumbs_up", "thumb_up", "👍", "good", "like", "liked", "upvote", "positive", "helpful", "correct"}
_GOOD |= {"approved", "accepted", "chosen", "desirable", "pass", "passed", "ok", "high"}
_BAD = {"down", "thumbs_down", "thumb_down", "👎", "bad", "dislike", "disliked", "downvote", "negative", "unhelpful"}
_BAD |= {"not_helpful", "incorrect", "wrong", "rejected", "undesirable", "fail", "failed", "low", "poor"}
_OPINIONS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)
_HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
_MEDIA = {"image", "images", "img", "video", "videos", "audio", "audios", "picture", "photo"}


@functools.lru_cache(maxsize=4096)
def flag_kind(key: str) -> _Kind | None:
    words = set(plain_name(key).split("_"))
    if not words <= _KNOWN or words == {"use"}:
        return "unknown" if words & _TELLING or words == {"use"} else None
    kind = next((kind for kind, own in _WORDS.items() if words & own), "omit" if "mask" in words else None)
    return _OPPOSITES.get(kind, kind) if kind and words & _NEGATIONS else kind


def truth(value: Any) -> bool | None:
    """Of true, yes, 1 and their opposites, as a value or as a cell's text."""
    if isinstance(value, bool | int | float | str) and "-" not in (written := as_text(value)[:12]):
        return _TRUTHS.get(plain_name(written))
    return None


def _opinion(value: Any) -> bool | None:
    if (number := _number(value)) is not None:
        return {1.0: True, 0.0: False, -1.0: False}.get(number)
    if isinstance(value, str) and len(value) < 20 and (known := plain_name(value.strip())) not in _TRUTHS:
        return _OPINIONS.get(known, _OPINIONS.get(known[:1]))  # an emoji may have a skin tone
    return truth(value)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) or not math.isfinite(number := float(value)) else number
    except (TypeError, ValueError, OverflowError):
        return None


def verdict_of(key: str, value: Any, source: SourceSpec) -> Verdict | None:
    """None if the key says nothing about training. Raises `SkippedRowError` if it may, and what is not clear."""
    is_named = key == source.columns.label or plain_name(key) == plain_name(source.columns.label or "")
    kind = flag_kind(key)
    if is_named and kind not in ("bad", "rating"):
        kind = "named"
    if kind is None or is_blank(value):
        return None
    if kind == "split":
        split = as_text(value).strip().lower()
        return "omit" if split in _HELD_OUT_SPLITS and source.split == "train" and source.weight != 0 else None
    if kind == "unknown":
        is_rating = "rating" in plain_name(key) and _number(value) is not None
        is_mask = isinstance(value, list) and all(truth(one) is not None for one in value)
        if _opinion(value) is None and not is_rating and not is_mask:
            return None
        fix = (
            f"If it judges the answer, set {columns_setting(label=key)}; if it says what to train, rename it to `train`"
        )
        raise _unclear(key, value, fix)
    if kind in ("train", "omit"):
        # A mask of 1 means "train" to some programs and "do not" to others.
        is_bare_mask = plain_name(key) == "mask" and _number(value) is not None
        if (is_set := truth(value)) is not None and not is_bare_mask:
            return "train" if is_set == (kind == "train") else "omit"
        raise _unclear(key, value, "Rename it to `train`, with the values true and false")
    return _judgement(key, value, kind, source)


def _judgement(key: str, value: Any, kind: _Kind, source: SourceSpec) -> Verdict | None:
    number, opinion = _number(value), _opinion(value)
    words = plain_name(key).split("_")
    # A column such as `correct_answer` holds an answer, which may well be "no" or 1.
    if (
        kind in ("good", "bad")
        and words[-1] in ("answer", "response")
        and words[0] != "is"
        and as_text(value).lower() not in ("true", "false")
    ):
        return None
    if number is not None and source.min_rating is not None and (kind not in ("good", "bad") or opinion is None):
        return "good" if number >= source.min_rating else "bad"
    if number is not None and (kind == "rating" or opinion is None):
        raise _unclear(key, value, "To tell good answers from bad, set `min_rating` to the lowest value that is good")
    if kind == "remark" and plain_name(key) == "label" and as_text(value).lower() in ("positive", "negative"):
        raise _unclear(key, value, f"If it judges the answer, set {columns_setting(label=key)}")
    if opinion is not None:
        return "good" if opinion == (kind != "bad") else "bad"
    if kind == "remark" or _is_neutral(value) or (kind != "named" and len(as_text(value).split()) > 3):
        return None
    raise _unclear(key, value, "Write good answers as true, yes or up, and bad ones as false, no or down")


def _is_neutral(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("neutral", "none", "null", "n/a", "na", "-")


def _unclear(key: str, value: Any, fix: str) -> SkippedRowError:
    shown = "binary data" if isinstance(value, bytes) else as_text(value)[:40]
    return SkippedRowError(
        UNCLEAR_FLAG,
        f"{key[:60]!r} is {shown}, which may mean that this is not to be trained. {fix}. If it has no bearing on "
        f"training, set `ignore: [{as_yaml(key)}]` in the source.",
    )


@functools.lru_cache(maxsize=4096)
def _is_media(key: str) -> bool:
    first, _, rest = plain_name(key).partition("_")
    return first in _MEDIA and rest in ("", "url", "urls", "path", "paths", "file", "files", "data", "base64", "1")


def refuse_media(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if _is_media(key) and not is_blank(value) and truth(value) is None:
            raise SkippedRowError(
                "not_text",
                f"The row has {key!r}, which the model would never see: only text can be trained. Remove such rows. "
                f"Only if the answers do not depend on it, set `ignore: [{as_yaml(key)}]` in the source.",
            )


class SpareKeys:
    """Judges the keys of one row's messages and parts that hold no text, and remembers those that mean nothing."""

    def __init__(self, source: SourceSpec, version: int) -> None:
        self.source, self.version = source, version
        self.ignored = {plain_name(key) for key in source.ignore}
        self.unused: dict[str, None] = {}
        self.holds_json = False
        """An answer is an object or a list, of which the user may have meant only a part."""

    def without_ignored(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self.ignored:
            return dict(values)
        return {key: value for key, value in values.items() if plain_name(key) not in self.ignored}

    def forbid_training(self, spare: Mapping[str, Any], owner: str, *, is_answer: bool) -> bool:
        if not spare:
            return False
        if self.version == 1:
            spare = {key: value for key, value in spare.items() if (owner, key) == ("message", "weight")}
        refuse_media(spare)
        forbidden = False
        for key, value in spare.items():
            if isinstance(value, dict):
                forbidden |= self.forbid_training(self.without_ignored(value), f"{owner}.{key}", is_answer=is_answer)
            elif is_answer and (verdict := verdict_of(key, value, self.source)):
                forbidden |= verdict in ("omit", "bad")
            elif not is_blank(value) and (is_answer or flag_kind(key) not in ("train", "omit")):
                self.unused[f"{owner}.{key}"] = None
        return forbidden
