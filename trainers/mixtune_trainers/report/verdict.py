"""Completes a summary with what was learned and forgotten, and puts that in words. Pure."""

import math
from collections.abc import Mapping, Sequence

from mixtune.runs.summary import BudgetSummary, ScaledBack, SelfReplaySummary, SourceSummary, Summary
from mixtune.spec import JobSpec, SelfReplaySpec
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.survey.guards import CHAT_NOT_MEASURED, misses_chat
from mixtune_trainers.report.preferences import doubts, in_words
from mixtune_trainers.report.rows import Row, change_interval, metrics_of, relative
from mixtune_trainers.report.task import task_in_words
from mixtune_trainers.training.state import TrainerState


def with_verdict(
    summary: Summary, plan: DataPlan, selected: TrainerState, rows: Mapping[str, Sequence[Row]]
) -> Summary:
    """`summary` already has the metrics of the answers."""
    spec = plan.spec
    sources = {
        source.name: _judged(summary.sources[source.name], spec, source, selected, rows.get(source.name, []))
        for source in plan.sources
    }
    budget = _budget(spec, sources, selected)
    kept = _self_replay(spec, selected)
    clients_first = sorted(sources, key=lambda name: sources[name].role != "client")
    tasks = (task_in_words(name, sources[name]) for name in clients_first)
    preferences = (in_words(name, source) for name, source in sources.items())
    verdict = " ".join(filter(None, [*tasks, *preferences, sentence(sources, budget, kept), *doubts(sources, rows)]))
    if kept:
        verdict += f" {_drift_in_words(kept)}"
    elif misses_chat(spec, plan.sources, chat_model=plan.tokenizer.has_template):
        verdict += f" {CHAT_NOT_MEASURED}"
    if selected.scaled_back:
        verdict += f" {_scaling_in_words(selected.scaled_back, selected.loss)}"
    judged = {"sources": sources, "forgetting_budget": budget, "self_replay": kept, "verdict": verdict}
    return summary.model_copy(update=judged | {"scaled_back": selected.scaled_back})


def _judged(
    source: SourceSummary, spec: JobSpec, plan: SourcePlan, selected: TrainerState, rows: Sequence[Row]
) -> SourceSummary:
    is_watched = plan.name in watched_sources(spec)
    role = "watched" if is_watched else "replay" if spec.sources[plan.index].replay else "client"
    figures = {
        "role": role,
        "eval_rows": len(rows),
        "eval_change": relative(source.eval_loss_before, source.eval_loss_after),
        "eval_change_interval": change_interval([row.before for row in rows], [row.after for row in rows]),
        "rows_never_trained": _never_trained(plan, selected.sources[plan.name].passes) if role == "client" else None,
        "metrics": source.metrics | metrics_of(rows),
        "repeated_rows": plan.repeated_rows,
    }
    return source.model_copy(update=figures)


def _never_trained(plan: SourcePlan, passes: float) -> int:
    """Exact where each row is one example. A streamed source's rows are estimated from its sample."""
    rows = plan.train.examples if plan.streamed else plan.rows_kept - plan.rows_held_out
    return plan.rows_held_out + round(rows * max(1 - passes, 0))


def _budget(spec: JobSpec, sources: Mapping[str, SourceSummary], selected: TrainerState) -> BudgetSummary | None:
    limit = spec.mix.forgetting_budget
    if limit is None:
        return None
    rises = {source.name: sources[source.name].eval_change for source in spec.sources if source.replay}
    known = {name: math.inf if rise is None else rise for name, rise in rises.items()}
    worst = max(known, key=known.__getitem__)
    found = selected.standing is not None and selected.standing[0] == 0
    intervals = [sources[name].eval_change_interval for name in rises]
    held = found and known[worst] <= limit
    return BudgetSummary(
        limit=limit,
        held=held,
        beyond_noise=held and all(interval and interval[1] <= limit for interval in intervals),
        checkpoint_inside=found,
        source=worst,
        rise=rises[worst],
    )


def _self_replay(spec: JobSpec, selected: TrainerState) -> SelfReplaySummary | None:
    if (state := selected.self_replay) is None or state.drift is None:
        return None
    limit = (spec.self_replay or SelfReplaySpec()).max_drift
    return SelfReplaySummary(drift=state.drift, max_drift=limit, prompts=state.held_out)


def _drift_in_words(kept: SelfReplaySummary) -> str:
    drift = f"{kept.drift:.0%} of the answers to {kept.prompts} other questions now begin otherwise"
    if kept.drift > kept.max_drift:
        return f"Self-replay did not hold the model: {drift}, and {kept.max_drift:.0%} are allowed."
    return f"With self-replay, {drift}; for a new voice or format in every answer, set self_replay: false."


def _scaling_in_words(scaled: ScaledBack, loss: float | None) -> str:
    cost = (
        ""
        if loss is None or scaled.loss is None
        else f", which took held-out loss from {scaled.loss:.3g} to {loss:.3g}"
    )
    return (
        f"No checkpoint was inside the limits on forgetting, so this model has {scaled.share:.0%} of the change of "
        f"step {scaled.step}{cost}. That checkpoint is kept as it was."
    )


def sentence(
    sources: Mapping[str, SourceSummary], budget: BudgetSummary | None, kept: SelfReplaySummary | None = None
) -> str:
    def clause(*roles: str) -> str:
        measured = {name: s for name, s in sources.items() if s.role in roles and s.eval_rows}
        return " and ".join(f"on {name} {change_in_words(source)}" for name, source in measured.items())

    learned, forgotten = clause("client"), clause("replay", "watched")
    clauses = [
        f"Held-out loss {learned}" if learned else "Learning was not measured, since no trained row was held out",
        f"{'loss' if learned else 'held-out loss'} {forgotten}" if forgotten else "forgetting was not measured",
    ]
    clauses = clauses[:1] if kept and not forgotten else clauses
    return "; ".join([*clauses, *([_outcome(budget)] if budget else [])]) + "."


def change_in_words(source: SourceSummary) -> str:
    change, interval = source.eval_change, source.eval_change_interval
    if change is None:
        return "is not finite"
    if interval and interval[0] <= 0 <= interval[1]:
        return f"stayed inside the noise ({percent(change)})"
    moved = f"{'rose' if change > 0 else 'fell'} {percent(abs(change)).lstrip('+')}"
    return moved if interval else f"{moved} (on too few rows to tell from noise)"


def percent(change: float) -> str:
    return f"{change:+.1%}" if abs(change) >= 0.1 else f"{change:+.2%}"


def _outcome(budget: BudgetSummary) -> str:
    named = f"the forgetting budget of {100 * budget.limit:g}%"
    if budget.held:
        return f"{named} held" + ("" if budget.beyond_noise else ", though by less than the noise")
    if budget.checkpoint_inside:
        return f"{named} was missed on the rows that judge, though the rows that steer were inside it"
    return f"{named} was missed: no checkpoint was inside it on the rows that steer, so this is the closest"
