"""A prepared run's batches, from any position."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from mixtune.runs.folder import RunFolder
from mixtune_data.mix.position import Cursor, Position, SourcePosition
from mixtune_data.mix.schedule import WeightChanges, phases, weights_at
from mixtune_data.mix.sources import CountedSource, Source, StreamedSource
from mixtune_data.mix.steps import Steps, Weights
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.rows.windows import Reading, WindowStart
from mixtune_data.store import load_encoder, load_table
from mixtune_data.streams import Blocks, Stream, local_stream


def open_batches(
    plan: DataPlan, folder: RunFolder, position: dict[str, Any] | None, stream: Stream, weights: Weights | None = None
) -> Steps:
    """The batches after `position`. `weights` takes the place of the spec's weights and schedule."""
    if position is None:
        start = Position(
            fingerprint=plan.fingerprint, sources={source.name: SourcePosition() for source in plan.sources}
        )
    else:
        start = Position.read(position, plan.fingerprint)
    encoder = functools.cache(lambda: load_encoder(plan, folder))

    def open_source(source: SourcePlan, cursor: Cursor) -> Source:
        settings = plan.spec.sources[source.index]
        seed = plan.spec.seed if settings.shuffle else None
        if not source.streamed:
            return CountedSource(source, lambda: load_table(folder, source, "train"), seed, cursor)

        def read(window: WindowStart) -> Blocks:
            recipe = plan.recipe(source)
            return stream(Reading(source.files, recipe.source, seed, window, source.shuffle), encoder(), recipe)

        return StreamedSource(source, read, seed, settings.max_broken, cursor)

    sources = {source.name: open_source(source, start.sources[source.name].cursor) for source in plan.sources}
    return Steps(plan, sources, start, weights)


def following(plan: DataPlan, changes: Callable[[], WeightChanges]) -> Weights:
    """The latest change that a step has reached, and until there is one the spec's weights."""
    schedule = phases(plan.spec, plan.sizes)

    def weights(step: int, progress: float) -> Mapping[str, float]:
        reached = [changed for first, changed in changes() if first <= step]
        return reached[-1] if reached else weights_at(schedule, progress)

    return weights


def local_batches(
    plan: DataPlan,
    folder: RunFolder,
    position: dict[str, Any] | None = None,
    changes: Callable[[], WeightChanges] = list,
) -> Steps:
    """The same batches as the feeder's, made in this process without Ray."""
    return open_batches(plan, folder, position, local_stream, following(plan, changes))
