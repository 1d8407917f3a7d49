"""Which checkpoint is delivered. The driver and the workers decide it alike."""

from collections.abc import Mapping

from mixtune.runs import checkpoints
from mixtune.runs.folder import RunFolder
from mixtune_trainers.training.state import TrainerState

States = Mapping[int, TrainerState]


def saved_states(folder: RunFolder) -> dict[int, TrainerState]:
    return {m.step: TrainerState.model_validate(m.loop) for m in checkpoints.list_checkpoints(folder)}


def trained_steps(states: States) -> list[int]:
    """Those that a run can go on from, the newest first."""
    return sorted((step for step, state in states.items() if not state.scaled_back), reverse=True)


def ranking(states: States) -> list[int]:
    """The evaluated steps, best first. Of equal scores the lower loss wins, and then the earlier step.

    Under self-replay, the latest wins of those that tie with the best.
    """
    keys = []
    for step, state in states.items():
        overrun, merit = state.standing or (0.0, state.score)
        if state.ties_best and state.best_score is not None:
            keys.append((overrun, state.excess_drift, state.best_score, -float(step), step))
        elif merit is not None:
            keys.append((overrun, state.excess_drift, merit, state.loss or 0.0, step))
    return [key[-1] for key in sorted(keys)]


def candidates(states: States, select: str | None) -> list[int]:
    """The step to deliver, then those that stand in if it is damaged."""
    latest = states[max(states)]
    best = ranking(states) if select not in (None, "last") or latest.budget or latest.self_replay else []
    return [*best, *sorted(states, reverse=True)]
