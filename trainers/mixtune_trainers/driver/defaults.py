"""Fills in the settings that depend on the run's length and data, so that `spec.json` shows every choice."""

from collections.abc import Collection

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.state import judged_sources

_EVAL_SHARE = 0.2
_MOST_STEPS_BETWEEN_EVALS = 500


def with_defaults(spec: JobSpec, steps: int, held_out: Collection[str]) -> JobSpec:
    """`held_out` names the sources that have rows to evaluate on."""
    judged = any(name in held_out for name in judged_sources(spec))
    for key, asked in (("eval.select", spec.eval.select == "best"), ("eval.patience", spec.eval.patience)):
        if asked and not judged:
            raise UserError(
                f"{key} needs held-out rows of a trained source that is not replay, and there are none. "
                f"Give one a holdout or an eval_path, or remove {key}.",
                key,
            )
    often = _EVAL_SHARE if steps * _EVAL_SHARE <= _MOST_STEPS_BETWEEN_EVALS else _MOST_STEPS_BETWEEN_EVALS
    evaluation = {"every": spec.eval.every or often, "select": spec.eval.select or ("best" if judged else "last")}
    train = spec.train.model_copy(update={"learning_rate": spec.learning_rate})
    return spec.model_copy(update={"train": train, "eval": spec.eval.model_copy(update=evaluation)})


def with_layout(spec: JobSpec, layout: Layout) -> JobSpec:
    """For the record only: each start decides the `auto` settings anew, from the spec that it is given."""
    keys = ("device", "precision", "zero_stage", "micro_batch_tokens", "activation_checkpointing", "compile")
    chosen = {key: getattr(layout, key) for key in keys} | {"offload": layout.offload != "none"}
    return spec.model_copy(update={"compute": spec.compute.model_copy(update=chosen)})
