"""What an objective is given, and what it supplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from torch import Tensor

from mixtune_data.batch import Counts, Example


@dataclass(frozen=True)
class Scored:
    """An example, and what the model makes of it."""

    example: Example
    log_probs: Tensor
    """Of its targets. In training they have a gradient."""
    reference: Sequence[float] = ()
    """The model at step 0's summed log-probability of each branch, for an objective that needs it."""

    def branches(self) -> Sequence[Tensor]:
        return list(self.log_probs.split([sequence.loss_tokens for sequence in self.example.sequences()]))

    def log_ratios(self) -> list[Tensor]:
        """For each branch, the log of how much likelier it has become."""
        return [branch.sum() - before for branch, before in zip(self.branches(), self.reference, strict=True)]


class SourceBatch(Protocol):
    """One source's examples in a step or an evaluation, over all ranks. Each call is a collective."""

    def examples(self) -> Sequence[Example]: ...

    def log_ratios(self, examples: Sequence[Example]) -> list[float]:
        """Of any examples of one sequence, without a gradient."""


class Objective:
    name: ClassVar[str]
    needs_reference: ClassVar[bool] = False

    def loss(self, scored: Scored) -> Tensor:
        raise NotImplementedError

    def size(self, counts: Counts) -> int:
        """A source's loss is the sum over its examples, divided by this."""
        return counts.examples

    def metrics(self, scored: Scored) -> dict[str, float]:
        """Each is averaged over the examples that have it."""
        return {}

    def for_batch(self, batch: SourceBatch) -> Self:
        """The objective for these examples, if it depends on all of them."""
        return self


def agreement(margin: float) -> float:
    """1 if the model has moved the preferred way, 0 if the other, and a half if it has not moved."""
    return 0.5 if margin == 0 else float(margin > 0)
