"""Each source's objective."""

from mixtune_data.plan import DataPlan
from mixtune_trainers.objectives.base import Objective
from mixtune_trainers.objectives.dpo import Dpo
from mixtune_trainers.objectives.kto import Kto
from mixtune_trainers.objectives.sft import CrossEntropy


def objectives_of(plan: DataPlan) -> dict[str, Objective]:
    objectives: dict[str, Objective] = {}
    for source, settings in zip(plan.sources, plan.spec.sources, strict=True):
        match source.objective:
            case "sft":
                objectives[source.name] = CrossEntropy()
            case "dpo":
                objectives[source.name] = Dpo(settings.beta)
            case "kto":
                max_length = plan.spec.train.max_length or plan.longest
                objectives[source.name] = Kto(settings.beta, source.good_share, max_length)
    return objectives
