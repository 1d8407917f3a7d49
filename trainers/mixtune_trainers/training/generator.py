"""Greedy answers to questions that all ranks hold, spread over the ranks in rounds."""

from collections.abc import Iterator, Sequence

from mixtune.errors import RunError
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.sizing.layout import Layout
from mixtune_trainers.step.generation import Draw, Request
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Pulse
from mixtune_trainers.training.messenger import Messenger, is_out_of_memory

_ROUND_TOKENS = 32_768


class GenerationError(RunError):
    """All ranks raise it together, and can go on training."""


class StopRequested(Exception):
    pass


class Generator:
    def __init__(self, engine: Engine, ranks: Ranks, layout: Layout, messenger: Messenger) -> None:
        self._engine, self._ranks, self._messenger = engine, ranks, messenger
        self._sharded = layout.zero_stage == 3
        # Under ZeRO-3 no rank can leave a pass to try a smaller one. So its cache stays near a micro-batch's memory.
        careful = self._sharded and layout.device == "gpu"
        self._round_tokens = min(_ROUND_TOKENS, 2 * layout.micro_batch_tokens) if careful else _ROUND_TOKENS

    def answers(self, requests: Sequence[Request], wording: Wording, *, may_stop: bool) -> list[list[int]]:
        """A collective. With `may_stop`, the driver's wish to stop ends it after a round."""
        made = self.draws(requests, wording, may_stop=may_stop)
        return [[one.token for one in answer if one.token not in wording.stops] for answer in made]

    def draws(self, requests: Sequence[Request], wording: Wording, *, may_stop: bool) -> list[list[Draw]]:
        """As `answers`, with the alternatives, and with the end of turn where an answer came to it."""
        answers: dict[int, list[Draw]] = {}
        waiting = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        while waiting:
            taken = list(self._round(requests, waiting))
            shares = [taken[rank :: self._ranks.size] for rank in range(self._ranks.size)]
            mine = self._own([requests[index] for index in shares[self._ranks.rank]], wording)
            stop = may_stop and self._ranks.rank == 0 and self._messenger.channel.stop_requested()
            made, stops = zip(*self._ranks.gather((mine, stop)), strict=True)
            self._messenger.report(Pulse())
            if errors := [one for one in made if isinstance(one, str)]:
                if not (is_out_of_memory(errors[0]) and len(shares[0]) > 1):
                    raise GenerationError(f"Generating answers failed with {errors[0]}")
                self._round_tokens = sum(_size(requests[index]) for index in shares[0]) // 2
                continue
            for share, theirs in zip(shares, made, strict=True):
                answers.update(zip(share, theirs, strict=True))
            waiting = waiting[len(taken) :]
            if waiting and any(stops):
                raise StopRequested
        return [answers[index] for index in range(len(requests))]

    def _round(self, requests: Sequence[Request], waiting: Sequence[int]) -> Iterator[int]:
        room = self._round_tokens * self._ranks.size
        for count, index in enumerate(waiting):
            room -= _size(requests[index])
            if room < 0 and count >= self._ranks.size:
                return
            yield index

    def _own(self, requests: Sequence[Request], wording: Wording) -> list[list[Draw]] | str:
        """The answers, or what went wrong."""
        try:
            with self._messenger.metered():
                return self._engine.generate(requests, wording.stops, wording.vocabulary)
        except Exception as error:
            if self._sharded and self._ranks.size > 1:
                raise
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _size(request: Request) -> int:
    return len(request.prompt) + request.max_tokens
