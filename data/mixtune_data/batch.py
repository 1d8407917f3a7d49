"""What the workers receive: examples, and the facts about one step's batch. Imports numpy only."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Limit = Literal["steps", "tokens", "epochs"]


@dataclass(frozen=True, eq=False)
class Example:
    """The tokens of one row, or of one piece of a long row."""

    source: str
    input_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """True where the token is a prediction target. Never true at position 0, which nothing precedes."""
    origin: str = ""
    """The row's place, as `file:line`."""
    branches: tuple[int, ...] = ()
    """Where each of a preference row's answers starts: the chosen and the rejected one, or KTO's only one.

    Each goes on from the tokens before the first, and sees no other. Its first token is the prompt's last, and is no
    target, so that every target is predicted from inside its own branch.
    """
    good: bool = True
    """False for an answer that KTO should make less likely."""
    alternatives: NDArray[np.int32] | None = None
    """[targets, any number]: other tokens in each target's place. The step gives their log-probabilities after its own.

    Only a worker makes such examples, and they have no branches.
    """

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def loss_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def scored_tokens(self) -> int:
        return self.loss_tokens + (0 if self.alternatives is None else self.alternatives.size)

    @property
    def digest(self) -> int:
        """64 bits that stand for the example's content."""
        return int(batch_digest([self])[:16], 16)

    def sequences(self) -> list["Example"]:
        """Each branch behind its own copy of the prompt."""
        if not self.branches:
            return [self]
        ends = (*self.branches[1:], self.tokens)
        places = (np.r_[: self.branches[0], start:end] for start, end in zip(self.branches, ends, strict=True))
        return [Example(self.source, self.input_ids[at], self.loss_mask[at], self.origin) for at in places]


@dataclass(frozen=True)
class Counts:
    """An amount of data, in each of the three units that a mix can count."""

    examples: int = 0
    tokens: int = 0
    loss_tokens: int = 0

    @staticmethod
    def of(examples: Iterable[Example]) -> "Counts":
        masks = [example.loss_mask for example in examples]
        return Counts(len(masks), sum(map(len, masks)), int(sum(map(np.count_nonzero, masks))))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.examples + other.examples, self.tokens + other.tokens, self.loss_tokens + other.loss_tokens)

    def in_unit(self, unit: str) -> int:
        return {"examples": self.examples, "tokens": self.tokens, "loss_tokens": self.loss_tokens}[unit]


@dataclass(frozen=True)
class BatchInfo:
    """One step's batch over all workers. Every rank gets the same."""

    step: int
    digest: str
    sources: dict[str, Counts]
    """This step's data, from the sources that are in it."""
    weights: dict[str, float]
    """The shares that were asked of this step."""
    progress_before: float
    progress: float
    """The largest of steps, tokens and epochs done after this step, each over its limit. 1 on the last batch."""
    epochs: float
    limit: Limit | None
    """Set on the last batch: the limit that ends the run."""
    passes: dict[str, float]
    skipped: dict[str, dict[str, int]]
    """Rows that could not be used so far, by source and reason."""
    position: dict[str, Any]
    """Cursors and credits after this step, as JSON. A feeder that is started from it gives the next batch."""
    delivered: dict[str, Counts]
    """Each source's data from step 1 up to and including this step."""
    requested: dict[str, float]
    """Each source's asked share over the same steps, in the mix's unit."""

    @property
    def total(self) -> Counts:
        return sum(self.sources.values(), Counts())


@dataclass(frozen=True)
class Batch:
    """One step's examples, in mix order."""

    info: BatchInfo
    examples: list[Example]


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a batch. An empty micro-batch is a filler that keeps the ranks in step."""

    info: BatchInfo
    micro_batches: list[list[Example]]


def batch_digest(examples: Sequence[Example]) -> str:
    """A hash of the token ids, the masks, where each example ends, and which answers are preferred."""
    digest = hashlib.blake2b(digest_size=16)
    for example in examples:
        digest.update(example.tokens.to_bytes(4, "little"))
        digest.update(example.input_ids.astype("<i4", copy=False).tobytes())
        digest.update(example.loss_mask.tobytes())
        if example.branches:
            digest.update(np.array([example.good, *example.branches], "<i4").tobytes())
    return digest.hexdigest()
