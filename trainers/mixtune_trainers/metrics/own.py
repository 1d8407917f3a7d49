"""A user's own metric: `FILE.py:FUNCTION`, called with `answer`, `reference` and `prompt` as far as it names them."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mixtune.errors import UserError
from mixtune.runs.confinement import code_allowed
from mixtune_trainers.metrics.figure import Case

_ARGUMENTS = ("answer", "reference", "prompt")


def importable(name: str) -> str:
    """As `module:function`, the form of `model.factory`. Its module travels to the workers in the same way."""
    file, _, function = name.rpartition(":")
    return f"{Path(file).stem}:{function}"


def load(name: str, *, sent: bool = False) -> Callable[[Case], float]:
    """The file is looked for where modules are. One that was `sent` to a worker lies there without its folder."""
    if not code_allowed():
        raise UserError(f"The metric {name} is code, which this service runs only with MIXTUNE_ALLOW_CODE set.")
    module_name, _, function_name = importable(name).rpartition(":")
    file = None if sent else _located(name)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UserError(f"The metric {name} could not be imported: {type(error).__name__}: {error}") from error
    if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise UserError(f"The metric {name} is in a file that is named like another module. Rename the file.")
    function = getattr(module, function_name, None)
    if not callable(function):
        raise UserError(f"The metric {name} names no function of that file.")
    return _checked(name, function)


def _located(name: str) -> Path:
    path = Path(name.rpartition(":")[0]).expanduser()
    file = next((Path(root, path).resolve() for root in (*sys.path, "") if Path(root, path).is_file()), None)
    if file is None:
        raise UserError(f"The metric {name} has no file. Put it beside the spec or in the current folder.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    importlib.invalidate_caches()
    return file


def _checked(name: str, function: Callable[..., Any]) -> Callable[[Case], float]:
    signature = inspect.signature(function)
    takes_all = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    wanted = [argument for argument in _ARGUMENTS if takes_all or argument in signature.parameters]
    try:
        signature.bind(**dict.fromkeys({"answer", *wanted}))
    except TypeError:
        raise UserError(f"The metric {name} should take `answer`, and may take `reference` and `prompt`.") from None

    def call(case: Case) -> float:
        try:
            value = function(**{key: text for key, text in asdict(case).items() if key in wanted})
        except Exception as error:
            raise UserError(
                f"The metric {name} failed on the answer {case.answer[:80]!r}: {type(error).__name__}: {error}"
            ) from error
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise UserError(f"The metric {name} should return a finite number or a bool, not {value!r:.80}.")
        return float(value)

    return call
