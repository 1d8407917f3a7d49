"""`compute.max_hours`, as the workers keep it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.state import TrainerState

OUT_OF_TIME = "max_hours"


class Deadline:
    def __init__(self, due: float | None, ranks: Ranks) -> None:
        self._due, self._ranks = due, ranks
        self._kept = 0.0

    @contextmanager
    def keeping_time_for(self) -> Iterator[None]:
        """Around work that has to be done again after the last step."""
        began = time.monotonic()
        yield
        self._kept = time.monotonic() - began

    def applied(self, state: TrainerState) -> TrainerState:
        """A collective. This step is the last if another would leave too little time."""
        if self._due is None or state.stop_reason:
            return state
        is_late = time.time() + state.seconds / state.step + self._kept >= self._due
        return state.model_copy(update={"stop_reason": OUT_OF_TIME}) if self._ranks.gather(is_late)[0] else state
