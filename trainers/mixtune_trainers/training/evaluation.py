"""Held-out loss. Every example counts once, whatever the number of workers."""

from collections.abc import Mapping, Sequence

from mixtune.runs.events import SourceEval
from mixtune_data.balance import balance
from mixtune_data.batch import Counts, Example
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.link import Link
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Pulse
from mixtune_trainers.training.state import finite

HeldOut = Mapping[str, Sequence[Example]]


def row_losses(held_out: HeldOut, engine: Engine, group: Ranks, link: Link, tokens: int) -> dict[str, list[float]]:
    """The summed loss of each example, on every rank. `tokens` is the size of a micro-batch."""
    examples = [example for source in held_out.values() for example in source]
    hands = balance(examples, engine.data_ranks, tokens)
    mine: list[float] = []
    for micro_batch in hands[engine.data_rank]:
        mine += engine.evaluate([micro_batch])
        if group.rank == 0:
            link.post(Pulse())
    losses: dict[Example, float] = {}
    for data_rank, theirs in group.gather((engine.data_rank, mine)):
        dealt = [example for micro_batch in hands[data_rank] for example in micro_batch]
        losses.update(zip(dealt, theirs, strict=True))
    return {name: [losses[example] for example in source] for name, source in held_out.items()}


def source_losses(held_out: HeldOut, losses: Mapping[str, Sequence[float]]) -> dict[str, SourceEval]:
    tokens = {name: Counts.of(examples).loss_tokens for name, examples in held_out.items()}
    return {name: SourceEval(loss=finite(sum(losses[name]) / n), loss_tokens=n) for name, n in tokens.items()}
