"""Log-probabilities without a gradient, of the model and of its reference. Every method is a collective."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mixtune.errors import RunError
from mixtune_data.balance import balance, regroup
from mixtune_data.batch import Example
from mixtune_trainers.engine.engine import Engine, MicroBatches
from mixtune_trainers.objectives.base import Scored
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.training.group import Ranks

Sums = tuple[float, ...]
"""The summed log-probability of each branch of an example."""


class Scorer:
    def __init__(self, engine: Engine, ranks: Ranks, layout: Layout, on_progress: Callable[[], None]) -> None:
        self._engine = engine
        self._ranks = ranks
        self._layout = layout
        self._on_progress = on_progress
        self.known: dict[int, Sums] = {}
        """The reference's sums by an example's digest: of all that were scored ahead, and of held-out ones."""

    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        """Every rank passes the same examples, scores its share, and gets all."""
        shares = balance(examples, self._engine.data_ranks, self._layout.micro_batch_tokens)
        groups = self.regrouped(shares[self._engine.data_rank])
        scored = dict(zip(flat(groups), self._own(groups, reference), strict=True))
        mine = [scored[example].numpy() for example in flat(shares[self._engine.data_rank])]
        found: dict[Example, Tensor] = {}
        for data_rank, theirs in self._ranks.gather((self._engine.data_rank, mine)):
            found.update(zip(flat(shares[data_rank]), map(torch.from_numpy, theirs), strict=True))
        return [found[example] for example in examples]

    def regrouped(self, *parts: MicroBatches) -> MicroBatches:
        """This rank's examples in fewer micro-batches, where all ranks have room: `balance` counts every token."""
        given, cost = [examples for part in parts for examples in part], self._engine.step.shared_token_cost
        if cost is None or len(given) < 2:
            return given
        groups = regroup([flat(part) for part in parts], self._layout.micro_batch_tokens, cost)
        count = max(1, *self._ranks.gather(len(groups)))
        return groups + [[]] * (count - len(groups)) if count < len(given) else given

    def held_out_reference(self, examples: Sequence[Example]) -> list[Sums]:
        """Scored in the same micro-batches as the model will score them, so that at step 0 the two are equal."""
        if self._layout.reference != "stored" and any(example.digest not in self.known for example in examples):
            sums = branch_sums(examples, self.log_probs(examples, reference=True))
            self.known.update(zip((example.digest for example in examples), sums, strict=True))
        return self._known(examples)

    def own_reference(self, micro_batches: MicroBatches) -> dict[Example, Sums]:
        """Each rank passes its own examples."""
        examples = flat(micro_batches)
        if self._layout.reference == "stored":
            return dict(zip(examples, self._known(examples), strict=True))
        return dict(zip(examples, branch_sums(examples, self._own(micro_batches, reference=True)), strict=True))

    def gathered(self, own: Sequence[Example]) -> list[Example]:
        # Workers that share sequences hold the same examples.
        return flat(dict(self._ranks.gather((self._engine.data_rank, own))).values())

    def _own(self, micro_batches: MicroBatches, reference: bool) -> list[Tensor]:
        log_probs = []
        for examples in micro_batches:
            log_probs += self._engine.log_probs(examples, reference=reference)
            self._on_progress()
        return log_probs

    def _known(self, examples: Sequence[Example]) -> list[Sums]:
        if unknown := [example for example in examples if example.digest not in self.known]:
            raise RunError(
                f"The run folder holds no reference score for {unknown[0].origin}. Restore its reference/ from a copy."
            )
        return [self.known[example.digest] for example in examples]


@dataclass(frozen=True)
class ScoredBatch:
    """A `SourceBatch`."""

    scorer: Scorer
    examples: Callable[[], Sequence[Example]]

    def log_ratios(self, examples: Sequence[Example]) -> list[float]:
        now, before = (self.scorer.log_probs(examples, reference=reference) for reference in (False, True))
        return [float(own.sum() - theirs.sum()) for own, theirs in zip(now, before, strict=True)]


def branch_sums(examples: Sequence[Example], log_probs: Sequence[Tensor]) -> list[Sums]:
    scored = (Scored(*pair) for pair in zip(examples, log_probs, strict=True))
    return [tuple(float(branch.sum()) for branch in one.branches()) for one in scored]


def flat(groups: Iterable[Sequence[Example]]) -> list[Example]:
    return [example for group in groups for example in group]
