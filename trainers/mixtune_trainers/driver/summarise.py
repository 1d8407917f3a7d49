"""Writes down how a run ended."""

from importlib.metadata import version

from mixtune import __version__
from mixtune.errors import RunError, UserError
from mixtune.runs.summary import Summary
from mixtune_trainers.training.state import TrainerState

_LIBRARIES = ("torch", "transformers", "peft", "deepspeed", "ray")


def ending_of(error: BaseException) -> Summary:
    if isinstance(error, KeyboardInterrupt):
        return Summary(status="stopped", stop_reason="signal")
    message = str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
    return Summary(status="failed", stop_reason="error", error=message)


def summarise(
    ending: Summary, latest: TrainerState, selected: TrainerState | None, parameters: tuple[int, int]
) -> Summary:
    """`ending` with the figures of the latest checkpoint, and the held-out losses of the delivered one."""
    after = selected.losses if selected else {}
    sources = {
        name: source.model_copy(
            update={"eval_loss_before": latest.losses_before.get(name), "eval_loss_after": after.get(name)}
        )
        for name, source in latest.sources.items()
    }
    figures = {
        "steps": latest.step,
        "selected_step": selected.step if selected else None,
        "seconds": latest.seconds,
        "tokens": latest.tokens,
        "tokens_per_second": latest.tokens / latest.seconds if latest.seconds else 0,
        "peak_memory_bytes": latest.peak_memory_bytes,
        "trainable_parameters": parameters[0],
        "frozen_parameters": parameters[1],
        "versions": {"mixtune": __version__} | {name: version(name) for name in _LIBRARIES},
        "sources": sources,
    }
    return ending.model_copy(update=figures)
