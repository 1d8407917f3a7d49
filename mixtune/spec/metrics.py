"""Internal: the names of metrics, and the `eval.judge` section."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from mixtune.spec.fields import Count, Section, Text, api_base

FIGURES = {
    "accuracy": ("accuracy", "no_label"),
    "macro_f1": ("macro_f1",),
    "exact_match": ("exact_match",),
    "number": ("number",),
    "json": ("json_fields", "json_valid"),
    "tool_call": ("tool_call", "tool_name"),
    "chrf": ("chrf",),
    "rouge_l": ("rouge_l",),
    "judge": ("judge",),
}
"""What each metric reports, its main figure first."""
NAMES = tuple(FIGURES)
TITLES = {
    "accuracy": "accuracy",
    "no_label": "answers that are no label",
    "macro_f1": "macro F1",
    "exact_match": "exact match",
    "number": "accuracy of the final number",
    "json_fields": "accuracy of JSON fields",
    "json_valid": "valid JSON",
    "tool_call": "accuracy of tool calls",
    "tool_name": "accuracy of tool names",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "judge": "the judge's score",
}
"""All are shares, from 0 to 1."""
JUDGE_KEY_VARIABLE = "MIXTUNE_JUDGE_API_KEY"

_OWN = re.compile(r"(.+\.py):([^\W\d]\w*)")
_TAKEN = {*TITLES, "loss", "preference_accuracy", "margin", "chosen_logp", "rejected_logp"}


def own_file(name: str) -> str | None:
    """The file of a user's `FILE.py:FUNCTION`."""
    return found[1] if (found := _OWN.fullmatch(name)) else None


def figures_of(name: str) -> tuple[str, ...]:
    return FIGURES.get(name) or (name.rpartition(":")[2],)


def shown(figure: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:.1%}" if figure in TITLES else f"{value:.4g}"


def shown_interval(figure: str, interval: tuple[float, float] | None) -> str:
    """Of a change."""
    if interval is None:
        return "too few rows"
    low, high = interval
    return f"{100 * low:+.1f} to {100 * high:+.1f} points" if figure in TITLES else f"{low:+.4g} to {high:+.4g}"


def heading(figure: str) -> str:
    title = TITLES.get(figure, figure)
    return title[0].upper() + title[1:] if figure in TITLES and figure != "chrf" else title


def _known(name: str) -> str:
    if own_file(name) is None:
        if name.strip().lower() not in NAMES:
            raise ValueError(f"should be {', '.join(NAMES)}, or your own FILE.py:FUNCTION")
        return name.strip().lower()
    if figures_of(name)[0] in _TAKEN:
        raise ValueError("should name a function that is not called like one of mixtune's own figures")
    return name


MetricName = Annotated[Text, AfterValidator(_known)]


class JudgeSpec(Section):
    """The model that compares answers, for the metric `judge`. Its key is read from MIXTUNE_JUDGE_API_KEY."""

    url: Text
    """The base of an OpenAI-compatible API, such as `http://localhost:8000/v1`."""
    model: Text
    rows: Count = 200
    """The most rows of a source that are judged. Each takes two requests."""
    criteria: Annotated[Text, Field(max_length=10_000)] | None = None
    """What makes an answer better; being correct and following the prompt unless given."""
    timeout: Annotated[float, Field(gt=0, le=600)] = 120
    """Seconds for one request."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        return api_base(url, JUDGE_KEY_VARIABLE)
