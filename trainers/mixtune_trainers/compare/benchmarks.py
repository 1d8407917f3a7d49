"""`eval.benchmarks`: tasks of lm-eval, on the base and on the delivered model."""

import difflib
import functools
import gc
import logging
import math
import random
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mixtune.cluster.capacity import Need
from mixtune.errors import UserError
from mixtune.runs import model_files
from mixtune.runs.confinement import code_allowed
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.summary import Metric
from mixtune.runs.team_secrets import use_team_secrets, withholds
from mixtune.spec import JobSpec, ModelSpec
from mixtune.spec.benchmarks import is_task_file
from mixtune_trainers.metrics.figure import Mean, paired_interval

Benchmarks = dict[str, dict[str, Metric]]
"""By task or group, and by metric."""

_KEY = "eval.benchmarks"


def check_benchmarks(spec: JobSpec) -> None:
    """Also fetches the tasks' data, so that nothing is found missing once the training has been paid for."""
    if not spec.eval.benchmarks:
        return
    if find_spec("lm_eval") is None:
        raise UserError(f"{_KEY} needs lm-eval, on every node: pip install 'mixtune[benchmarks]'", _KEY)
    if spec.model.factory:
        raise UserError(f"{_KEY} needs a transformers model, and model.factory builds another. Remove it.", _KEY)
    _load(spec)


def run_benchmarks(
    spec: JobSpec, folder: RunFolder, warn: Callable[[str], None], on_progress: Callable[[], None]
) -> Benchmarks:
    """A failure is a warning: the model is there, and is worth more than these figures."""
    try:
        if spec.compute.device == "gpu" and "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from mixtune_trainers.compare.on_device import on_device

            work = functools.partial(_compare, spec, folder, lambda: None)
            return on_device(work, Need("gpu", spec.compute.accelerator), on_progress)
        return _compare(spec, folder, on_progress)
    except Exception as error:  # a task is a program, and may fail in any way
        warn(f"The benchmarks could not be run: {error or type(error).__name__}")
        return {}


def _load(spec: JobSpec) -> Any:
    """lm-eval's tasks and groups, with their data."""
    use_team_secrets()
    import datasets
    from huggingface_hub import constants
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    if withholds("hub"):  # What one team's token has fetched is not for another.
        datasets.config.HF_DATASETS_CACHE = Path(constants.HF_HUB_CACHE, "mixtune-datasets")
    names = [task for task in spec.eval.benchmarks if not is_task_file(task)]
    manager = TaskManager(include_defaults=bool(names))  # Indexing its own takes seconds.
    if unknown := [name for name in names if name not in manager.all_tasks]:
        close = difflib.get_close_matches(unknown[0], manager.all_tasks)
        advice = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
        raise UserError(f"{_KEY} names {unknown[0]!r}, which is no task of lm-eval. {advice}", _KEY)
    tasks = [_task_file(task) if is_task_file(task) else task for task in dict.fromkeys(spec.eval.benchmarks)]
    try:
        loaded = manager.load(tasks)
    except Exception as error:  # the libraries raise many types
        raise UserError(f"{_KEY}: a task or its data cannot be loaded: {error}", _KEY) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"{_KEY}: {name} needs images, or runs code that the model writes. Remove it.", _KEY)
    return loaded


def _task_file(path: str) -> str:
    if not code_allowed():
        raise UserError(f"{_KEY}: a task file is code, which this service does not allow.", _KEY)
    file = Location(path)
    if not file.is_file():
        raise UserError(f"{_KEY}: the task file {path} does not exist.", _KEY)
    return str(model_files.local_copy(file.parent, [file.name]) / file.name)


def _compare(spec: JobSpec, folder: RunFolder, on_progress: Callable[[], None]) -> Benchmarks:
    import torch

    device = torch.device("cuda" if spec.compute.device != "cpu" and torch.cuda.is_available() else "cpu")
    base = spec.model.model_copy(update={"new_tokens": []})
    tuned = ModelSpec(path=str(folder.model), trust_remote_code=spec.model.trust_remote_code)
    before, sizes = _evaluate(spec, base, device, on_progress, cached=True)
    gc.collect()
    torch.cuda.empty_cache()
    after, _ = _evaluate(spec, tuned, device, on_progress, cached=False)
    children = before.get("group_subtasks", {})
    members = {name for names in children.values() for name in names}
    shown = [name for name in before["results"] if name not in members]
    while empty := [name for name in shown if children.get(name) and not _figures(before, name)]:
        shown = [one for name in shown for one in (children[name] if name in empty else [name])]
    return {
        name: {_title(key): _metric(before, after, name, key, sizes) for key in _figures(before, name)}
        for name in shown
    }


def _evaluate(
    spec: JobSpec, model: ModelSpec, device: Any, on_progress: Callable[[], None], *, cached: bool
) -> tuple[Any, dict[str, int]]:
    """As `lm-eval` does by default: without the chat template, and with each task's own number of shots."""
    import torch
    from lm_eval import evaluate

    from mixtune_trainers.compare.harness import HarnessModel

    random.seed(0)
    np.random.seed(1234)
    torch.manual_seed(1234)
    loaded, most = _load(spec), spec.eval.benchmark_rows
    sizes = {name: len(task.eval_docs) for name, task in loaded["tasks"].items()}
    for task in loaded["tasks"].values():
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(seed=1234)
    # Not its `limit`, which takes the first rows. Nor the run's seed, so that runs share the base's responses.
    samples = {
        name: sorted(random.Random(0).sample(range(size), most)) for name, size in sizes.items() if most and size > most
    }
    results = evaluate(
        HarnessModel(model, device, on_progress, cached=cached), loaded, samples=samples or None, bootstrap_iters=0
    )
    return results, sizes


def _figures(results: Any, name: str) -> list[str]:
    """Keys such as `acc,none`: a metric and a filter."""
    found = results["results"].get(name, {})
    return [
        key for key, value in found.items() if "," in key and "_stderr," not in key and isinstance(value, int | float)
    ]


def _title(key: str) -> str:
    metric, _, answer_filter = key.partition(",")
    return metric if answer_filter == "none" else f"{metric} ({answer_filter})"


def _metric(before: Any, after: Any, name: str, key: str, sizes: dict[str, int]) -> Metric:
    """It has an interval where it is the mean of its rows' values."""
    tasks = _tasks_of(before, name)
    metric, _, answer_filter = key.partition(",")
    figures = [float(results["results"][name][key]) for results in (before, after)]
    rows = [
        [
            row[metric]
            for task in tasks
            for row in results["samples"][task]
            if row["filter"] == answer_filter and metric in row
        ]
        for results in (before, after)
    ]
    are_means = len(rows[0]) == len(rows[1]) and all(
        own
        and all(np.isscalar(value) and not isinstance(value, str) for value in own)
        and math.isclose(np.mean(own), figure)
        for own, figure in zip(rows, figures, strict=True)
    )
    first, last = (figure if math.isfinite(figure) else None for figure in figures)
    size = sum(sizes[task] for task in tasks)
    return Metric(
        before=first,
        after=last,
        rows=len(rows[0]),
        interval=paired_interval(Mean(rows[0]), Mean(rows[1])) if are_means else None,
        sampled_from=size if size > len(rows[0]) else None,
    )


def _tasks_of(results: Any, name: str) -> list[str]:
    children = results.get("group_subtasks", {}).get(name)
    return [task for child in children for task in _tasks_of(results, child)] if children else [name]
