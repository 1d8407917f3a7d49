"""Generation, for many prompts at once. A prompt's answer depends on no other prompt, up to rounding."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mixtune_data.balance import MIN_SHARED_TOKENS
from mixtune_trainers.step.decoders import can_batch, decoder_for
from mixtune_trainers.step.linear import FixedWeights
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import Decoder, Step

# Of one batch, with each sequence counted as long as the longest may grow. It bounds the cache of keys and values.
BATCH_TOKENS = {"cpu": 32768, "cuda": 32768}
PROMPT_TOKENS = {"cpu": 4096, "cuda": 16384}
BATCH_ROWS = 256
_BLOCK = 256


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0.0
    """At 0, always the likeliest token."""
    seed: int = 0
    alternatives: int = 0
    """So many other tokens, the likeliest, come with each that is drawn."""


class Draw(NamedTuple):
    token: int
    alternatives: Sequence[int] = ()
    log_probs: Sequence[float] = ()
    """If there are alternatives: the model's own, whatever the temperature, of the token and then of those."""


def generate(
    step: Step, requests: Sequence[Request], stops: Collection[int], vocabulary: int
) -> Iterator[tuple[int, int]]:
    """The tokens of `draw`, without those that end an answer."""
    return ((index, one.token) for index, one in draw(step, requests, stops, vocabulary) if one.token not in stops)


@torch.no_grad()
def draw(
    step: Step,
    requests: Sequence[Request],
    stops: Collection[int],
    vocabulary: int,
    call: Callable[[Decoder], Tensor] | None = None,
) -> Iterator[tuple[int, Draw]]:
    """Each token as it is made, with the index of its request. A token in `stops` is the last of its answer.

    Ids from `vocabulary` on only pad the embeddings, and are never drawn. `call` is what wraps the step, if anything.
    When the step is sharded, all ranks generate together, each for its own requests.
    """
    call = call or step
    weights = nullcontext if step.settings.sharded else FixedWeights().in_use
    for live in _batches(step, requests):
        batch = [requests[index] for index in live]
        decoder = decoder_for(step, [one.prompt for one in batch], max(one.max_tokens for one in batch))
        randoms = {index: np.random.default_rng(requests[index].seed) for index in live}
        made = 0
        while live:
            _any_rank(step, busy=True)
            with weights():
                logits = call(decoder)
            temperatures = [requests[index].temperature for index in live]
            tokens = sample_tokens(logits[:, :vocabulary], temperatures, [randoms[index].random() for index in live])
            counts = [requests[index].alternatives for index in live]
            made += 1
            yield from zip(live, _with_alternatives(logits, vocabulary, tokens, counts), strict=True)
            rows = closing_gaps(
                [tokens[row] not in stops and made < requests[index].max_tokens for row, index in enumerate(live)]
            )
            live = [live[row] for row in rows]
            if live:
                decoder.advance(rows, [tokens[row] for row in rows])
    while _any_rank(step, busy=False):
        call(decoder_for(step, [[0]], 1))


def _batches(step: Step, requests: Sequence[Request]) -> Iterator[list[int]]:
    """Prompts of like length go together."""
    wanted = (index for index, request in enumerate(requests) if request.max_tokens > 0)
    most_rows, kind = BATCH_ROWS if can_batch(step) else 1, step.device.type
    shared = _common_beginning(requests) if Shortcut.TRIMMING in step.shortcuts and step.uses_our_attention else 0
    batch: list[int] = []
    room = 0
    for index in sorted(wanted, key=lambda index: len(requests[index].prompt)):
        rows, length, own_room = len(batch) + 1, len(requests[index].prompt), requests[index].max_tokens
        computed = shared + rows * (length - shared)
        fits = computed <= PROMPT_TOKENS[kind] and rows * (length + max(room, own_room)) <= BATCH_TOKENS[kind]
        if batch and (rows > most_rows or not fits):
            yield batch
            batch, room = [], 0
        batch.append(index)
        room = max(room, own_room)
    if batch:
        yield batch


def _common_beginning(requests: Sequence[Request]) -> int:
    """The tokens that a batch computes once, such as those of a system prompt."""
    columns = zip(*(request.prompt for request in requests), strict=False)
    common = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
    return common if common >= MIN_SHARED_TOKENS else 0


def closing_gaps(going_on: Sequence[bool]) -> list[int]:
    """The rows that go on. The last ones take the places of those that ended, so that few caches have to move."""
    count = sum(going_on)
    last = (row for row in range(count, len(going_on)) if going_on[row])
    return [row if going_on[row] else next(last) for row in range(count)]


def _likeliest(logits: Tensor) -> Tensor:
    """`argmax`, which on a CPU looks at one value at a time. `amax` is vectorised, and finds the block to look in."""
    rows, size = logits.shape
    if not logits.is_cpu or size < _BLOCK:
        return logits.argmax(-1)
    whole = size - size % _BLOCK
    blocks = logits[:, :whole].unflatten(1, (-1, _BLOCK))
    best = blocks.amax(-1).argmax(-1)
    place = torch.cat([blocks[torch.arange(rows), best], logits[:, whole:]], dim=1).argmax(-1)
    return torch.where(place < _BLOCK, best * _BLOCK + place, whole + place - _BLOCK)


def _with_alternatives(logits: Tensor, vocabulary: int, tokens: Sequence[int], counts: Sequence[int]) -> list[Draw]:
    if not any(counts):
        return [Draw(token) for token in tokens]
    log_probs = logits.log_softmax(-1, torch.float32)[:, :vocabulary]
    drawn = torch.tensor(tokens, device=logits.device)[:, None]
    own = log_probs.gather(1, drawn)
    values, others = log_probs.scatter_(1, drawn, -torch.inf).topk(min(max(counts), vocabulary - 1))
    rows = zip(tokens, others.tolist(), torch.cat([own, values], 1).tolist(), counts, strict=True)
    return [Draw(token, ids[:count], row[: count + 1]) if count else Draw(token) for token, ids, row, count in rows]


def sample_tokens(logits: Tensor, temperatures: Sequence[float], draws: Sequence[float]) -> list[int]:
    """`draws` are uniform between 0 and 1."""
    tokens = _likeliest(logits)
    if any(temperatures):
        temperature, draw = torch.tensor([temperatures, draws], device=logits.device)[:, :, None]
        cumulative = (logits.float() / temperature.clamp(min=1e-5)).softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(cumulative, draw * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        tokens = torch.where(temperature > 0, drawn, tokens[:, None]).squeeze(1)
    return tokens.tolist()


def _any_rank(step: Step, *, busy: bool) -> bool:
    """ZeRO-3 gathers each layer collectively, so a rank that is done calls the model for as long as another does."""
    if not step.settings.sharded:
        return busy
    flag = torch.tensor(int(busy), device=step.device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)
