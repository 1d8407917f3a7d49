"""Finds what is wrong with a run's metrics before it trains."""

from collections.abc import Collection

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune.spec.metrics import figures_of, own_file
from mixtune_data.plan import DataPlan
from mixtune_trainers.driver.code import factory_sources
from mixtune_trainers.metrics import judge, own

_OF_PREFERENCES = ("preference_accuracy", "margin")
_CANNOT_SELECT = ("judge", "no_label")


def metric_code(spec: JobSpec) -> dict[str, bytes]:
    """The source files of the user's own metrics, for the workers. Each has loaded here."""
    code: dict[str, bytes] = {}
    for name in (name for source in spec.sources for name in source.metrics or () if own_file(name)):
        own.load(name)
        code |= factory_sources(own.importable(name))
    return code


def check_judge(spec: JobSpec) -> None:
    if spec.eval.judge:
        judge.check(spec.eval.judge)


def check_selection(plan: DataPlan, held_out: Collection[str]) -> None:
    if plan.spec.eval.selecting is None:
        return
    name, figure = plan.spec.eval.selecting
    source = next(source for source in plan.sources if source.name == name)
    if name not in held_out:
        raise UserError(f"eval.select needs held-out rows of {name}. Give it a holdout or an eval_path.", "eval.select")
    known = [one for metric in source.metrics for one in figures_of(metric) if one not in _CANNOT_SELECT]
    known += _OF_PREFERENCES if source.objective != "sft" else ()
    if figure not in known:
        raise UserError(
            f"eval.select names {figure}, but what can select on {name} is {', '.join(known) or 'only its loss'}. "
            f"Name one of those, add a metric to sources[{source.index}].metrics, or use `best` for the lowest loss.",
            "eval.select",
        )
