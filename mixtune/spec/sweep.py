"""Internal: the `sweep` section, which lists values for any settings. Each combination of them is one run."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from mixtune.spec.fields import refusal

MOST_RUNS = 64
STOP_EARLY = "stop_early"
SHARED_DATA_VARIABLE = "MIXTUNE_SHARED_DATA"
"""Names the run folder whose prepared data a run may copy."""

_PATH = re.compile(r"model(\.(path|tokenizer|weights))?|self_replay\.prompts|sources\b.+\.(path|eval_path)")
_PREPARED_ALIKE = re.compile(
    r"seed|priority|(checkpoints|export|trackers)\b.*|tune\.(rank|alpha|dropout)|sources\b.+\.beta"
    r"|train\.(\w*learning_rate|schedule|warmup|weight_decay|betas|eps|max_grad_norm)"
    r"|self_replay\.(share|max_drift)|eval\.(every|patience|min_improvement)|compute\.(max_hours|max_restarts)"
)


def _entries(section: Mapping[str, Any], at: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be written with dots, or nested as in the spec itself."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{at}{name}.")
        else:
            yield f"{at}{name}", value


def _checked(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    sweep = dict(_entries(section))
    if not isinstance(sweep.get(STOP_EARLY, True), bool):
        raise refusal("should be true or false", STOP_EARLY)
    for key, values in axes(sweep).items():
        if re.match(r"(name|sweep)\b", key):
            raise refusal("cannot be swept", key)
        if not isinstance(values, list) or not values:
            raise refusal("should be a list of values to try, such as [1e-4, 3e-4]", key)
        if len({json.dumps(value, default=str) for value in values}) < len(values):
            raise refusal("lists a value twice. To repeat a run, sweep seed", key)
    if not axes(sweep):
        raise refusal("lists no setting. Write one as train.learning_rate: [1e-4, 3e-4], or remove the section")
    if (runs := math.prod(map(len, axes(sweep).values()))) > MOST_RUNS:
        raise refusal(f"makes {runs:,} runs, one for each combination, and {MOST_RUNS} is the most. List fewer values")
    return sweep


SweepField = Annotated[dict[str, Any] | None, BeforeValidator(_checked)]


def axes(sweep: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values for key, values in sweep.items() if key != STOP_EARLY}


def combinations(sweep: Mapping[str, Any]) -> list[dict[str, Any]]:
    listed = axes(sweep)
    return [dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values())]


def swept_paths(sweep: Mapping[str, Any]) -> dict[str, str]:
    """The values that name something to read, by keys such as `sweep.model[1]`."""
    return {
        f"sweep.{key}[{index}]": value
        for key, values in axes(sweep).items()
        for index, value in enumerate(values)
        if _PATH.fullmatch(key) and isinstance(value, str)
    }


def swept_setting(key: str) -> str:
    """`model.path` for `sweep.model[1]`. A key outside the sweep stays as it is."""
    setting = re.sub(r"^sweep\.(.+)\[\d+\]$", r"\1", key)
    return "model.path" if setting == "model" else setting


def set_in(settings: dict[str, Any], key: str, value: Any) -> None:
    """For a key below `sweep`, whose own keys have dots."""
    section = settings.get("sweep")
    sweep = settings["sweep"] = dict(_entries(section)) if isinstance(section, dict) else {}
    listed, index = re.fullmatch(r"sweep\.(.*?)(?:\[(\d{1,9})\])?", key, re.DOTALL).groups()  # type: ignore[union-attr]
    if index and isinstance(values := sweep.get(listed), list) and int(index) < len(values):
        values[int(index)] = value
    elif value is None:
        sweep.pop(key.removeprefix("sweep."), None)
    else:
        sweep[key.removeprefix("sweep.")] = value


def shaping_data(values: Mapping[str, Any]) -> dict[str, Any]:
    """Runs that agree in these have the same prepared data."""
    return {key: value for key, value in values.items() if not _PREPARED_ALIKE.fullmatch(key)}


def label(values: Mapping[str, Any]) -> str:
    """Such as `learning_rate=0.0001, rank=8`."""
    short = [key.rpartition(".")[2] for key in values]
    names = short if len(set(short)) == len(short) else values
    shown = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values.values())
    return ", ".join(f"{name}={text}" for name, text in zip(names, shown, strict=True))
