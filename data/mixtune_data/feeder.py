"""One actor makes every batch and divides it; each worker asks it for its part, a fixed number of steps ahead."""

import gc
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixtune.errors import RunError, UserError
from mixtune.runs.folder import RunFolder
from mixtune_data.balance import balance
from mixtune_data.batch import RankBatch
from mixtune_data.batches import following, open_batches
from mixtune_data.mix.schedule import WEIGHT_DELAY_STEPS, WeightChanges
from mixtune_data.plan import DataPlan
from mixtune_data.streams import ray_stream
from mixtune_data.wire import from_bytes, to_bytes

PREFETCH_STEPS = 4
# After step N a worker asks for batch N + 1 + prefetch, and making a batch looks at the next one's weights.
_STEERED_PREFETCH_STEPS = WEIGHT_DELAY_STEPS - 2
# A call costs the actor more than a rank's part does. So where ranks are many, each asks for several steps at once.
_RANKS_A_STEP_MORE, _MOST_STEPS_A_CALL = 32, 16
DEADLINE_SECONDS = 1200.0

_Part = tuple[bytes, bytes]
"""A step's `BatchInfo`, and a rank's micro-batches."""
_Reply = _Part | Exception | None


class _Feed:
    """The actor. It works only when asked, so the workers' requests are the prefetch."""

    def __init__(
        self, plan: DataPlan, folder: RunFolder, position: dict[str, Any] | None, ranks: int, micro_batch_tokens: int
    ) -> None:
        self._parts: list[dict[int, _Part]] = [{} for _ in range(ranks)]
        self._batches = self._balanced(plan, folder, position, micro_batch_tokens)
        self._made = 0
        self._changes: WeightChanges = ()
        self._error: Exception | None = None
        gc.freeze()  # Otherwise every few batches set the collector going through all that was imported.

    def _balanced(
        self, plan: DataPlan, folder: RunFolder, position: dict[str, Any] | None, micro_batch_tokens: int
    ) -> Iterator[list[_Part]]:
        weights = following(plan, lambda: self._changes)
        for batch in open_batches(plan, folder, position, ray_stream, weights):
            info = pickle.dumps(batch.info)
            yield [(info, to_bytes(share)) for share in balance(batch.examples, len(self._parts), micro_batch_tokens)]

    def parts(self, rank: int, numbers: range, changes: WeightChanges, done: int) -> list[_Reply]:
        """A rank's parts of the batches with these numbers, counted from the start. Those before `done` are dropped."""
        self._changes, held = changes, self._parts[rank]
        for old in [number for number in held if number < done]:
            del held[old]
        return [self._part(rank, number) for number in numbers]

    def _part(self, rank: int, number: int) -> _Reply:
        """None after the last.

        An error that has its own message is returned: Ray would print a traceback for each prefetched request.
        """
        while self._made <= number:
            if isinstance(self._error, UserError | RunError):
                return self._error
            if self._error is not None:
                raise self._error
            try:
                divided = next(self._batches, None)
            except Exception as error:
                self._error = error
                continue
            if divided is None:
                return None
            for parts, part in zip(self._parts, divided, strict=True):
                parts[self._made] = part
            self._made += 1
        return self._parts[rank][number]


@dataclass(frozen=True)
class Feeder:
    """A handle that can be sent to workers. The actor ends with `stop`, or with the process that started it."""

    actor: Any
    prefetch: int = PREFETCH_STEPS
    """In calls."""
    steps_a_call: int = 1

    @staticmethod
    def start(
        plan: DataPlan,
        folder: RunFolder,
        position: dict[str, Any] | None,
        ranks: int,
        micro_batch_tokens: int,
        changes: WeightChanges = (),
    ) -> "Feeder":
        """Returns at once. The actor asks for no CPU, because the workers may hold them all."""
        # Ray Data leaves actors beside it for good, and an autoscaler never removes a node that has one.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "enable_task_events": False, "scheduling_strategy": here}
        actor: Any = ray.remote(_Feed).options(**options).remote(plan, folder, position, ranks, micro_batch_tokens)
        actor.parts.remote(0, range(1), changes, 0)  # the streams start while the workers do
        if plan.spec.mix.forgetting_budget:
            return Feeder(actor, _STEERED_PREFETCH_STEPS)
        steps = min(1 + ranks // _RANKS_A_STEP_MORE, _MOST_STEPS_A_CALL)
        return Feeder(actor, max(PREFETCH_STEPS // steps, 2), steps)

    def batches(
        self, rank: int, changes: Callable[[], WeightChanges] = list, deadline: float = DEADLINE_SECONDS
    ) -> Iterator[RankBatch]:
        """Each request carries what `changes` gives at that moment, which must be the same on every rank."""
        spans = (range(first, first + self.steps_a_call) for first in itertools.count(0, self.steps_a_call))
        # Workers that share a rank move in step, so each has what came before the call that this one just received.
        ahead = self.prefetch * self.steps_a_call
        requests = (self.actor.parts.remote(rank, span, changes(), span.start - ahead) for span in spans)
        pending = deque(itertools.islice(requests, self.prefetch))
        while True:
            parts = _received(pending.popleft(), deadline)
            if isinstance(parts[-1], tuple):
                pending.append(next(requests))
            for part in parts:
                if isinstance(part, Exception):
                    raise part
                if part is None:
                    return
                yield RankBatch(pickle.loads(part[0]), from_bytes(part[1]))

    def stop(self) -> None:
        ray.kill(self.actor)


def _received(request: Any, deadline: float) -> list[_Reply]:
    try:
        parts: list[_Reply] = ray.get(request, timeout=deadline)
    except GetTimeoutError:
        raise TimeoutError(
            f"No batch came for {deadline:g} seconds. Check that every node reaches the sources and the run folder, "
            "and has memory to spare for the tasks that read them."
        ) from None
    except RayActorError as error:
        raise ConnectionError("The feeder, which makes the batches, was lost.") from error
    return parts
