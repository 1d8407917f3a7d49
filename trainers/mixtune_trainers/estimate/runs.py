"""Inspects a spec's runs for their work. A sweep's data is read once for each way in which it is prepared."""

from collections.abc import Callable

from torch import nn

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune.spec.sweep import label, shaping_data
from mixtune_data.inspection import InspectionReport, as_problem
from mixtune_data.plan import DataPlan, Problem
from mixtune_trainers.estimate.work import work_of
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.sizing.layout import Devices

Inspected = tuple[InspectionReport, DataPlan | None]


def inspect_runs(
    spec: JobSpec, samples: int, inspect: Callable[[JobSpec, int], Inspected], devices: Devices | None
) -> tuple[InspectionReport, tuple[DataPlan, nn.Module] | None]:
    """The first run's inspection, with every run's work and errors, and its plan and skeleton if there are none.

    `devices` stand in for the spec's workers.
    """
    runs = spec.runs()
    report, first_plan = first = inspect(runs[0][1], samples)
    read, works = {label(shaping_data(runs[0][0])): first}, []
    first_model = None
    for values, run in runs if first_plan else ():
        if (key := label(shaping := shaping_data(values))) not in read:
            read[key] = inspect(run, 0)
        own_report, plan = read[key]
        errors = [problem for problem in own_report.problems if problem.level == "error"]
        try:
            if plan:
                own = plan.spec.changed({name: value for name, value in values.items() if name not in shaping})
                model = skeleton(own.model, own.tune)
                first_model = model if first_model is None else first_model
                works.append(work_of(plan.model_copy(update={"spec": own}), model))
        except UserError as error:
            errors.append(as_problem(error))
        report.problems = [*report.problems, *(_of_run(problem, label(values)) for problem in errors)]
        if errors:
            return report, None
    report.work = [work.model_copy(update={"workers": (devices.count,) * 2}) if devices else work for work in works]
    return report, None if first_plan is None or first_model is None else (first_plan, first_model)


def _of_run(problem: Problem, run: str) -> Problem:
    return problem.model_copy(update={"message": f"With {run}: {problem.message}"}) if run else problem
