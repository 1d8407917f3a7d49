"""A step's loss with the model's own answers as one more term."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mixtune_data.batch import Example
from mixtune_trainers.engine.engine import Loss
from mixtune_trainers.self_replay.state import OPENING_TOKENS
from mixtune_trainers.self_replay.writing import OwnAnswer
from mixtune_trainers.step.step import StepOutput

# The weights of the three terms. They are large, since a divergence of 0.01 already changes one answer in four.
_DIVERGENCE, _HUBER, _MARGIN = 10, 1, 1.5
_HUBER_NATS = 0.5
_TEMPERATURE = 4
"""Of the divergence. At 1 it hardly sees the runners-up of a token that is nearly certain."""
_DECIDING = 0.5
"""The weight of the first token of a voice or a label, beside the mix's loss."""
_FIRST_TOKENS = 16
_NEARLY_ALL = 0.8


class Base(NamedTuple):
    """What an own answer is held to. Both have a row for each of its targets."""

    log_probs: Tensor
    """Of the base's likeliest tokens."""
    ceilings: Tensor
    """On the log-probabilities of the client's first tokens, which are the last of the example's alternatives."""


OwnAnswers = Mapping[Example, Base]


class Openings(NamedTuple):
    """The first tokens of the client's answers."""

    commonest: Sequence[int] = ()
    of_voices: Collection[int] = ()
    """Those with which nearly all of one source's answers begin. A label, which is the whole answer, is no voice."""

    @classmethod
    def of(cls, sources: Collection[Sequence[Example]]) -> "Openings":
        of_voices = {token for rows in sources for token in _voice_tokens(rows)}
        counts = _first_tokens(row for rows in sources for row in rows)
        return cls([token for token, _ in counts.most_common(_FIRST_TOKENS)], of_voices)


def deciding_tokens(rows: Sequence[Example]) -> Collection[int]:
    """Those that begin a source's voice or labels. It has labels if nearly all of its answers are repeated."""
    answers = Counter(row.input_ids[row.loss_mask].tobytes() for row in rows)
    repeated = sum(count for count in answers.values() if count > 1)
    return set(_first_tokens(rows)) if repeated >= _NEARLY_ALL * len(rows) else _voice_tokens(rows)


def _voice_tokens(rows: Sequence[Example]) -> set[int]:
    counts = _first_tokens(row for row in rows if row.loss_tokens > OPENING_TOKENS)
    return {token for token, count in counts.items() if count >= _NEARLY_ALL * len(rows)}


def _first_tokens(rows: Iterable[Example]) -> Counter[int]:
    return Counter(token for row in rows for token in row.input_ids[row.loss_mask][:1].tolist())


def held(answer: OwnAnswer, clients: Openings) -> tuple[Example, Base]:
    """A first token of the client's must stay below the last of the base's likeliest, unless it is one of them.

    A voice's is moved down there even then, but for an answer that it begins. Held where the base has it, a step
    behind the winner, it would win on prompts that are not replayed.
    """
    log_probs, likeliest = torch.tensor(answer.log_probs), [answer.answer_ids[0], *answer.alternatives[0]]
    last = answer.log_probs[0][-1]
    voiced = [token for token in likeliest[1:] if token in clients.of_voices]
    log_probs[0, [likeliest.index(token) for token in voiced]] = last
    ceilings = torch.zeros(len(log_probs), len(clients.commonest))
    ceilings[0, [at for at, token in enumerate(clients.commonest) if token in voiced or token not in likeliest]] = last
    alternatives = np.array([[*own, *clients.commonest] for own in answer.alternatives], np.int32)
    return replace(answer.example(), alternatives=alternatives), Base(log_probs, ceilings)


class WithFirstTokens:
    """Adds the cross-entropy of the token that decides whether a question gets the client's answer.

    In the mix's loss it is one token of many, while own answers hold it down with a term of its own. It would then
    lose on those of the client's questions that sound like anybody's.
    """

    def __init__(self, mix: Loss, tokens: Mapping[str, Collection[int]], examples: int) -> None:
        """`tokens` has each source's deciding ones, and `examples` counts the mix's over all ranks."""
        self._mix, self._tokens, self._scale = mix, tokens, _DECIDING / max(examples, 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return not self._places(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        loss = self._mix(examples, output)
        return loss - self._scale * output.log_probs[places].sum() if (places := self._places(examples)) else loss

    def _places(self, examples: Sequence[Example]) -> list[int]:
        starts = accumulate((example.scored_tokens for example in examples), initial=0)
        return [
            start
            for example, start in zip(examples, starts, strict=False)
            if any(token in self._tokens.get(example.source, ()) for token in _first_tokens([example]))
        ]


class WithOwnAnswers:
    """The mix's loss stays as it is.

    A KL divergence holds the odds among the base's likeliest tokens. It cannot see probability that goes to any other,
    so a Huber loss holds the likeliest one's log-probability. Cross-entropy would raise that without end, and so change
    the very answers that it is meant to keep. Neither minds the client's voice until it is about to win, which on a
    prompt a little closer to the client's it then does. So a hinge loss keeps it far behind.
    """

    def __init__(self, mix: Loss, own: OwnAnswers, weight: float) -> None:
        """`own` are those of all ranks."""
        self._mix, self._own = mix, own
        self._scale = weight / max(sum(example.loss_tokens for example in own), 1)

    def is_summed(self, examples: Sequence[Example]) -> bool:
        return self._own.keys().isdisjoint(examples) and self._mix.is_summed(examples)

    def __call__(self, examples: Sequence[Example], output: StepOutput) -> Tensor:
        """In a micro-batch, own answers come after the mix's examples."""
        own = [example for example in examples if example in self._own]
        if not own:
            return self._mix(examples, output)
        parts = zip(*(self._own[example] for example in own), strict=True)
        base = Base(*(torch.cat(part).to(output.log_probs.device) for part in parts))
        count = sum(example.scored_tokens for example in own)
        of_mix, of_own = output.log_probs.split([len(output.log_probs) - count, count])
        term = self._scale * _distance(of_own.view(len(base.log_probs), -1), base)
        others = examples[: -len(own)]
        return term + self._mix(others, output._replace(log_probs=of_mix)) if others else term


def _distance(log_probs: Tensor, base: Base) -> Tensor:
    now, of_clients = log_probs.split([part.shape[1] for part in base], dim=1)
    soft_now, soft_base = (part.div(_TEMPERATURE).log_softmax(1) for part in (now, base.log_probs))
    divergence = _TEMPERATURE**2 * F.kl_div(soft_now, soft_base, reduction="sum", log_target=True)
    huber = F.smooth_l1_loss(now[:, 0], base.log_probs[:, 0], reduction="sum", beta=_HUBER_NATS)
    excess = F.pad(of_clients - base.ceilings, (0, 1)).amax(1)
    margin = F.smooth_l1_loss(excess, torch.zeros_like(excess), reduction="sum")
    return _DIVERGENCE * divergence + _HUBER * huber + _MARGIN * margin
