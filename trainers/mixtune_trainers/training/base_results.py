"""The base model's held-out losses and answers, kept so that a new start, or a sweep's next run, need not make them.

They follow from the client's rows, so they rest in the run folder and in no cache of the node.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mixtune_data.batch import Example
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.scoring import Scorer

Item = TypeVar("Item")
Result = TypeVar("Result")

_PROBE = Example("", np.arange(8, dtype=np.int32), np.arange(8) > 0)


class BaseResults:
    """For use only while the model is that of step 0."""

    def __init__(self, assignment: Assignment, scorer: Scorer, ranks: Ranks) -> None:
        self._assignment, self._scorer, self._ranks = assignment, scorer, ranks

    def of(
        self,
        items: Sequence[Item],
        compute: Callable[[Sequence[Item]], list[Result]],
        *,
        kind: object,
        content: Callable[[Item], object],
    ) -> list[Result]:
        """A collective. `kind` and an item's `content` are all that its result depends on, besides the model."""
        if self._assignment.deadline is not None:  # The time that this takes is kept free after the last step.
            return compute(items)
        file = self._assignment.folder.base_results / f"{_hash((self._model, kind))}.json"
        known: dict[str, Any] = {}
        if self._ranks.rank == 0:
            with suppress(FileNotFoundError, ValueError):
                known = json.loads(file.read_bytes())
        known, keys = self._ranks.gather(known)[0], [_hash(content(item)) for item in items]
        if missing := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
            known.update(zip(missing, compute(list(missing.values())), strict=True))
            if self._ranks.rank == 0:
                file.write_bytes(json.dumps(known).encode())
        return [known[key] for key in keys]

    @cached_property
    def _model(self) -> object:
        """With the bits of what it computes, which other weights, another precision or other kernels would change."""
        spec, [probed] = self._assignment.spec, self._scorer.log_probs([_PROBE])
        new_tokens = spec.model.new_tokens and (spec.model.new_tokens, spec.seed)
        return self._assignment.model_fingerprint, spec.tune.quantize, new_tokens, probed.tolist()


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
