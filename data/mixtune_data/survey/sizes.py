"""Sizes that follow from the data: of a step, of a piece of replay text, and of the whole run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_data.batch import Counts, Limit
from mixtune_data.mix.schedule import Limits, Phase, phases
from mixtune_data.plan import SourcePlan

DEFAULT_MAX_LENGTH = 2048
MAX_BATCH_TOKENS = 4_000_000
_MIN_PIECE_TOKENS, _USUAL_EXAMPLE_TOKENS = 32, 128
# With fewer, 66 rows of six labels taught the look of a label and not the labels.
_LEAST_EXAMPLES_SEEN, _MOST_EPOCHS = 400, 8
_LEAST_STEPS, _EXAMPLES_IN_A_STEP = 40, 8
_REPLAY_ONLY_BATCH_TOKENS = 32_768


def _provisional_phases(
    spec: JobSpec, known: Mapping[str, Counts], piece: int
) -> tuple[list[Phase], dict[str, Counts]]:
    """Replay is read after the step is sized, so it stands in as plain text in examples like the other sources'."""
    own = sum(known.values(), Counts())
    length = own.tokens // own.examples if own.examples else DEFAULT_MAX_LENGTH
    length = piece if spec.mix.unit == "examples" else length
    sizes = {source.name: known.get(source.name, Counts(1, length, length)) for source in spec.sources}
    return phases(spec, sizes), sizes


def _token_shares(weights: Mapping[str, float], sizes: Mapping[str, Counts], unit: str) -> dict[str, float]:
    tokens = {
        name: weight and weight * sizes[name].tokens / sizes[name].in_unit(unit) for name, weight in weights.items()
    }
    total = math.fsum(tokens.values())
    return {name: part / total for name, part in tokens.items()}


def suitable_epochs(trained: Sequence[SourcePlan]) -> int:
    """More than one for a few conversations, if held-out rows can tell which checkpoint is best."""
    if not any(source.held_out.examples for source in trained):
        return 1
    if not all(source.chat and source.objective == "sft" and not source.streamed for source in trained):
        return 1
    return min(math.ceil(_LEAST_EXAMPLES_SEEN / max(sum(one.train.examples for one in trained), 1)), _MOST_EPOCHS)


def default_batch_tokens(spec: JobSpec, known: Mapping[str, Counts], piece: int) -> int:
    """A hundredth of the run; from 2.5M tokens on less, growing with the root of the run as the best batch size does.

    `known` has the sources that are not replay, and `piece` is the most tokens of plain text.
    `train.steps` plays no part, so a short trial has the real batches.
    """
    schedule, sizes = _provisional_phases(spec, known, piece)
    shares = _token_shares(schedule[0].weights, sizes, spec.mix.unit)
    own = [name for name in known if shares[name]]
    epoch = max((sizes[name].tokens / shares[name] for name in own), default=math.inf)
    run = min(epoch * (spec.train.epochs or 1), spec.train.tokens or math.inf)
    if run == math.inf:
        return _REPLAY_ONLY_BATCH_TOKENS
    example = max((sizes[name].tokens / sizes[name].examples for name in own), default=_USUAL_EXAMPLE_TOKENS)
    least = max(2 * example, min(_EXAMPLES_IN_A_STEP * example, run / _LEAST_STEPS))
    if replay := [shares[source.name] for source in spec.sources if source.replay and shares[source.name]]:
        # Room for a piece of each beside an example, so that every step has its share.
        least = max(least, min(_MIN_PIECE_TOKENS / min(replay) + example, 2 * run / _LEAST_STEPS))
    tokens = min(max(min(run / 100, 16 * math.sqrt(run)), least), MAX_BATCH_TOKENS)
    return max(1, int(tokens) // 64 * 64 if tokens > 640 else int(tokens))


def replay_piece_lengths(spec: JobSpec, known: Mapping[str, Counts], longest: int) -> dict[int, int]:
    """By source: no longer than its share of one step. Else most steps would have no replay, and a few little else."""
    lengths = {index: longest for index, source in enumerate(spec.sources) if source.replay}
    if not lengths or spec.mix.unit == "examples" or (not known and spec.train.batch_examples):
        return lengths
    schedule, sizes = _provisional_phases(spec, known, longest)
    shares = [_token_shares(phase.weights, sizes, spec.mix.unit) for phase in schedule]
    for index in lengths:
        name, is_split = spec.sources[index].name, spec.sources[index].overflow in (None, "split")
        step = spec.train.batch_tokens or (spec.train.batch_examples or 1) * sizes[name].tokens
        if is_split and (share := next((phase[name] for phase in shares if phase[name]), None)):
            lengths[index] = min(longest, max(_MIN_PIECE_TOKENS, int(step * share)))
    return lengths


@dataclass(frozen=True)
class Forecast:
    steps: int
    limit: Limit
    passes: dict[str, float]
    amounts: dict[str, Counts]

    @property
    def total(self) -> Counts:
        return sum(self.amounts.values(), Counts())

    def shares(self, unit: str) -> dict[str, float]:
        total = max(self.total.in_unit(unit), 1)
        return {name: amount.in_unit(unit) / total for name, amount in self.amounts.items()}


def forecast(spec: JobSpec, sources: Sequence[SourcePlan]) -> Forecast:
    """Follows the run phase by phase. Inside one, steps and passes grow in proportion to the tokens."""
    sizes, limits = {source.name: source.train for source in sources}, Limits.of(spec.train)
    schedule = phases(spec, sizes)
    steps, tokens, passes = 0.0, 0.0, dict.fromkeys(sizes, 0.0)
    for phase, until in zip(schedule, [*(phase.at for phase in schedule[1:]), 1.0], strict=True):
        shares = _token_shares(phase.weights, sizes, spec.mix.unit)
        speeds = {name: share / sizes[name].tokens for name, share in shares.items() if share}
        step_tokens = _step_tokens(spec, [(source, shares[source.name]) for source in sources if shares[source.name]])
        pacing = [source.name for source in spec.sources if source.name in speeds and not source.replay]
        to_reach: dict[Limit, float] = {
            "epochs": max(((until * limits.epochs - passes[name]) / speeds[name] for name in pacing), default=math.inf),
            "steps": (until * limits.steps - steps) * step_tokens,
            "tokens": until * limits.tokens - tokens,
        }
        limit = min(to_reach, key=to_reach.__getitem__)
        if (length := max(to_reach[limit], 0.0)) == math.inf:
            raise UserError(
                f"From {phase.at:g} of the run on, mix.schedule trains replay alone, so no epoch could end. "
                "Set train.steps or train.tokens.",
                "mix.schedule",
            )
        steps, tokens = steps + length / step_tokens, tokens + length
        passes = {name: done + length * speeds.get(name, 0.0) for name, done in passes.items()}
    amounts = {name: scaled(size, passes[name]) for name, size in sizes.items()}
    return Forecast(max(1, math.ceil(steps - 1e-6)), limit, passes, amounts)


def _step_tokens(spec: JobSpec, shares: Sequence[tuple[SourcePlan, float]]) -> float:
    mean_length = 1 / sum(share * source.train.examples / source.train.tokens for source, share in shares)
    if spec.train.batch_examples:
        return spec.train.batch_examples * mean_length
    # The example that no longer fits is more likely a long one, and leaves half its length unused.
    size = spec.train.batch_tokens or 0
    unused = sum(share * min(source.typical_length, size) for source, share in shares) / 2
    return max(size - unused, mean_length)


def scaled(counts: Counts, factor: float) -> Counts:
    return Counts(round(counts.examples * factor), round(counts.tokens * factor), round(counts.loss_tokens * factor))
