"""Fills in the settings that depend on the run's length and data, so that `spec.json` shows every choice."""

from collections.abc import Collection

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.spec import JobSpec
from mixtune.spec.job import PREFERENCE_RATES
from mixtune_data.plan import DataPlan
from mixtune_data.self_replay import client_sources, is_supervised, settings_for
from mixtune_trainers.driver.metric_checks import check_selection
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.state import judged_sources

_EVAL_SHARE = 0.2
_MOST_STEPS_BETWEEN_EVALS = 500
# An update changes a layer's output in proportion to its width, so a narrow model learns little at the usual rate.
_USUAL_WIDTH, _HIGHEST_RATES = 4096, {"lora": 1e-3, "full": 1e-4}
# Own answers pull the model back hard, and the usual momentum then carries it past the base's answers again and again.
_SELF_REPLAY_MOMENTUM = 0.5


def with_defaults(plan: DataPlan, held_out: Collection[str]) -> JobSpec:
    """`held_out` names the sources that have rows to evaluate on."""
    spec, steps = plan.spec, plan.steps
    judged = any(name in held_out for name in judged_sources(spec))
    check_selection(plan, held_out)
    by_loss = spec.eval.patience and not spec.eval.selecting
    for key, asked in (("eval.select", spec.eval.select == "best"), ("eval.patience", by_loss)):
        if asked and not judged:
            raise UserError(
                f"{key} needs held-out rows of a trained source that is not replay, and there are none. "
                f"Give one a holdout or an eval_path, or remove {key}.",
                key,
            )
    often = _EVAL_SHARE if steps * _EVAL_SHARE <= _MOST_STEPS_BETWEEN_EVALS else _MOST_STEPS_BETWEEN_EVALS
    evaluation = {"every": spec.eval.every or often, "select": spec.eval.select or ("best" if judged else "last")}
    train = spec.train.model_copy(update={"learning_rate": _learning_rate(plan), "betas": _betas(plan)})
    return spec.model_copy(update={"train": train, "eval": spec.eval.model_copy(update=evaluation)})


def _learning_rate(plan: DataPlan) -> float:
    spec = plan.spec
    if spec.train.learning_rate:
        return spec.train.learning_rate
    if not is_supervised(spec, plan.sources):
        return max(PREFERENCE_RATES[spec.tune.method], spec.train.min_learning_rate)
    if any(source.chat for source in client_sources(spec, plan.sources)):
        config = base_model.read_config(spec.model)
        width = (config.get("text_config") or config).get("hidden_size")
        if isinstance(width, int) and 0 < width < _USUAL_WIDTH:
            return min(float(f"{spec.learning_rate * _USUAL_WIDTH / width:.1g}"), _HIGHEST_RATES[spec.tune.method])
    return spec.learning_rate


def _betas(plan: DataPlan) -> tuple[float, float]:
    spec = plan.spec
    replays = settings_for(spec, plan.sources, chat_model=plan.tokenizer.has_template)
    if spec.train.betas is None and is_supervised(spec, plan.sources) and replays:
        return _SELF_REPLAY_MOMENTUM, spec.betas[1]
    return spec.betas


def with_layout(spec: JobSpec, layout: Layout) -> JobSpec:
    """For the record only: each start decides the `auto` settings anew, from the spec that it is given."""
    keys = ("device", "precision", "zero_stage", "micro_batch_tokens", "activation_checkpointing", "compile")
    chosen = {key: getattr(layout, key) for key in keys} | {"offload": layout.offload != "none"}
    return spec.model_copy(update={"compute": spec.compute.model_copy(update=chosen)})
