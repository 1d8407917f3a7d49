"""For a run that starts from another's model: whether that run's task was kept."""

from collections.abc import Mapping, Sequence

from mixtune.runs import base_model
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import SourceSummary
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.store import is_prepared, load_plan
from mixtune_trainers.report.task import task_metrics

# Of a metric in points, and of the loss relative to what it was.
_SLIGHT = 0.02
_NOT_MEASURED = "Whether the earlier run's task was kept is not measured: add its source with `weight: 0`."


def earlier_tasks(plan: DataPlan) -> list[str] | None:
    """The sources that the earlier run had too, known by their files' content. None if the model is no run's."""
    model = plan.spec.model
    if model.path is None or base_model.on_hub(model):
        return None
    run = RunFolder(base_model.model_folder(model).parent)
    if base_model.model_folder(model) not in (run.model, run.merged) or not is_prepared(run):
        return None
    theirs = {content for source in _tasks(load_plan(run)) for content in _contents(source)}
    return [source.name for source in _tasks(plan) if _contents(source) <= theirs]


def kept_in_words(tasks: Sequence[str], sources: Mapping[str, SourceSummary]) -> str | None:
    """Nothing for a run that only goes on with the same data."""
    if all(name in tasks for name, source in sources.items() if source.role == "client"):
        return None
    measured = [name for name in tasks if sources[name].eval_rows]
    return " ".join(_fate(name, sources[name]) for name in measured) or _NOT_MEASURED


def _fate(name: str, source: SourceSummary) -> str:
    """By the metric that leads, or else by the loss."""
    lead = next(iter(task_metrics(source).values()), None)
    if lead and lead.before is not None and lead.after is not None:
        harm, is_sure = lead.before - lead.after, lead.interval is not None and lead.interval[1] < 0
    elif source.eval_change is None:
        harm, is_sure = float("inf"), True
    else:
        harm, is_sure = source.eval_change, bool(source.eval_change_interval and source.eval_change_interval[0] > 0)
    if harm <= _SLIGHT:
        return f"The earlier task, {name}, was kept."
    if not is_sure:
        return f"The earlier task, {name}, may have suffered: it got worse, on too few rows to tell from noise."
    fix = "give it a higher weight" if source.role == "client" else "train on it too, by removing its `weight: 0`"
    return f"The earlier task, {name}, was not kept: to keep it, {fix}."


def _tasks(plan: DataPlan) -> list[SourcePlan]:
    return [source for source in plan.sources if not plan.spec.sources[source.index].replay]


def _contents(source: SourcePlan) -> set[tuple[int, str]]:
    return {(file.size, file.digest) for file in source.files}
