"""Fills each step's batch from the sources. What comes out depends on the plan and the position alone."""

import math
from collections.abc import Callable, Iterator, Mapping

from mixtune_data.batch import Batch, BatchInfo, Counts, Example, Limit, batch_digest
from mixtune_data.mix.mixer import Mixer
from mixtune_data.mix.position import Position, SourcePosition
from mixtune_data.mix.schedule import Limits, phases, weights_at
from mixtune_data.mix.sources import Source
from mixtune_data.plan import DataPlan

Weights = Callable[[int, float], Mapping[str, float]]
"""Every source's share for a step, given its number and the progress before it. The shares sum to 1."""


class Steps(Iterator[Batch]):
    def __init__(
        self, plan: DataPlan, sources: Mapping[str, Source], start: Position, weights: Weights | None = None
    ) -> None:
        self._spec, self._sources, self._fingerprint = plan.spec, sources, plan.fingerprint
        self._limits = Limits.of(plan.spec.train)
        schedule = phases(plan.spec, plan.sizes)
        self._weights_for = weights or (lambda _, progress: weights_at(schedule, progress))
        self._step, self._epochs = start.step, start.epochs
        self._mixer = Mixer({name: start.sources[name].credit for name in sources})
        self._owed = {name: start.sources[name].owed for name in sources}
        self._delivered = {name: start.sources[name].delivered for name in sources}
        self._tokens = sum(counts.tokens for counts in self._delivered.values())
        self._weights: dict[str, float] = {}
        self._pacing: list[Source] = []
        """The sources that make an epoch: those that are trained now and are not replay."""

    def __next__(self) -> Batch:
        if self._limit():
            raise StopIteration
        progress_before, weights = self._progress(), self._weights
        examples = self._fill()
        counts = self._book(examples)
        position = self._position()
        limit = self._limit()
        total_owed = math.fsum(self._owed.values())
        info = BatchInfo(
            step=self._step,
            digest=batch_digest(examples),
            sources=counts,
            weights=weights,
            progress_before=progress_before,
            progress=1.0 if limit else self._progress(),
            epochs=self._epochs,
            limit=limit,
            passes={name: source.passes() for name, source in self._sources.items()},
            skipped={name: source.skipped() for name, source in self._sources.items()},
            position=position.model_dump(mode="json"),
            delivered=dict(self._delivered),
            requested={name: owed / total_owed for name, owed in self._owed.items()},
        )
        return Batch(info, examples)

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def _progress(self) -> float:
        return self._limits.progress(self._step, self._tokens, self._epochs)

    def _limit(self) -> Limit | None:
        """What ends the run here, if anything. If nothing does, the next step's weights are set."""
        if limit := self._limits.reached(self._step, self._tokens, self._epochs):
            return limit
        if (weights := dict(self._weights_for(self._step + 1, self._progress()))) != self._weights:
            self._weights = weights
            self._mixer.set_weights(weights)
            trained = [source for source in self._spec.sources if source.name in self._mixer.parts]
            self._pacing = [self._sources[source.name] for source in trained if not source.replay]
        return "tokens" if self._step and self._tokens + self._peek().tokens > self._limits.tokens else None

    def _size(self, example: Example) -> int:
        unit = self._spec.mix.unit
        return example.loss_tokens if unit == "loss_tokens" else example.tokens if unit == "tokens" else 1

    def _peek(self) -> Example:
        return self._sources[self._mixer.choose(lambda name: self._size(self._sources[name].peek()))].peek()

    def _fill(self) -> list[Example]:
        """At least one example, and more for as long as they fit the step and the run."""
        train = self._spec.train
        room = min(train.batch_tokens or math.inf, self._limits.tokens - self._tokens)
        examples: list[Example] = []
        while len(examples) != train.batch_examples and self._epochs < self._limits.epochs:
            example = self._peek()
            if (room := room - example.tokens) < 0 and examples:
                break
            examples.append(example)
            self._mixer.deliver(example.source, self._size(example))
            self._sources[example.source].advance()
            if self._pacing:
                self._epochs = max(self._epochs, min([source.passes() for source in self._pacing]))
        return examples

    def _book(self, examples: list[Example]) -> dict[str, Counts]:
        by_source = {name: [example for example in examples if example.source == name] for name in self._sources}
        counts = {name: Counts.of(own) for name, own in by_source.items() if own}
        total = sum(counts.values(), Counts())
        self._step += 1
        self._tokens += total.tokens
        for name in self._sources:
            self._delivered[name] += counts.get(name, Counts())
            self._owed[name] += self._weights.get(name, 0.0) * total.in_unit(self._spec.mix.unit)
        return counts

    def _position(self) -> Position:
        sources = {
            name: SourcePosition(
                cursor=source.cursor(),
                credit=self._mixer.credits[name],
                owed=self._owed[name],
                delivered=self._delivered[name],
            )
            for name, source in self._sources.items()
        }
        return Position(fingerprint=self._fingerprint, step=self._step, epochs=self._epochs, sources=sources)
