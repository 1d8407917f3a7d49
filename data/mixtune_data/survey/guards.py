"""What the sources that measure forgetting can and cannot show."""

from collections.abc import Iterator, Sequence

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import Problem, SourcePlan

CHAT_NOT_MEASURED = "Chat ability is not measured: this is a chat model, and forgetting is watched on plain text alone."
_LEAST_BUDGET_ROWS, _ENOUGH_BUDGET_ROWS = 4, 32


def guards(spec: JobSpec, plans: Sequence[SourcePlan]) -> list[SourcePlan]:
    """The sources whose held-out loss measures forgetting: those that are replay or watched."""
    watched = watched_sources(spec)
    return [
        plan for plan in plans if plan.held_out.examples and (spec.sources[plan.index].replay or plan.name in watched)
    ]


def misses_chat(spec: JobSpec, plans: Sequence[SourcePlan], *, chat_model: bool) -> bool:
    measured = guards(spec, plans)
    return chat_model and bool(measured) and not any(plan.chat for plan in measured)


def guard_problems(spec: JobSpec, plans: Sequence[SourcePlan], *, chat_model: bool) -> Iterator[Problem]:
    """Raises `UserError` for a budget that could not be measured."""
    for plan in plans:
        if spec.mix.forgetting_budget is None or not spec.sources[plan.index].replay:
            continue
        rows = plan.eval_rows
        need = f"mix.forgetting_budget steers by half of its held-out rows and is judged by the rest, and it has {rows}"
        fix = f"Give it a holdout or an eval_path of {_ENOUGH_BUDGET_ROWS} rows or more."
        if rows < _LEAST_BUDGET_ROWS:
            raise UserError(f"Source {plan.name!r}: {need}. {fix}", f"sources[{plan.index}].holdout")
        if rows < _ENOUGH_BUDGET_ROWS:
            yield Problem(source=plan.name, message=f"{need}, so both will be noisy. {fix}")
    if misses_chat(spec, plans, chat_model=chat_model):
        yield Problem(message=f"{CHAT_NOT_MEASURED} To watch it, add a source of conversations with `weight: 0`.")
