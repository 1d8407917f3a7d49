"""What one forward and backward pass holds beside the weights, for any number of tokens. Imports no torch."""

from dataclasses import dataclass

from mixtune_trainers.sizing.layout import DeviceKind

_CHUNK_LOGITS = {"cpu": 2**24, "gpu": 2**27}
_CHUNK_LOGIT_BYTES = 8  # The logit and its gradient in half precision, and an fp32 copy.
_WHOLE_LOGIT_BYTES = 14
_HEAD_ROWS = 5  # The last layer's output, its norm, the targets' rows, and their gradient in parts and whole.


@dataclass(frozen=True)
class Growth:
    """Bytes in half precision."""

    per_token: float = 0
    fixed: float = 0
    per_pair: float = 0
    """For each two tokens of one example, where attention keeps all its scores."""

    @staticmethod
    def through(tokens: int, once: int, twice: int) -> "Growth":
        """From the bytes at `tokens`, and at twice as many."""
        if twice > 2.02 * once:
            per_pair = (twice - 2 * once) / (2 * tokens**2)
            return Growth(max(0, once / tokens - per_pair * tokens), per_pair=per_pair)
        per_token = max(0, twice - once) / tokens
        return Growth(per_token, max(0, once - per_token * tokens))

    def at(self, tokens: float, longest: int) -> float:
        return self.fixed + tokens * (self.per_token + self.per_pair * longest)


@dataclass(frozen=True)
class Activations:
    saved: tuple[Growth, ...]
    """What each layer leaves for the backward pass, its output included."""
    working: tuple[Growth, ...]
    """What each kind of layer needs beyond that while it runs, forward or backward."""
    layer_input: Growth
    shared: Growth
    """Made before the first layer: embeddings, RoPE's angles, masks."""
    vocabulary: int
    whole_logits: bool
    """The model makes the logits of every token at once."""

    def peak(self, device: DeviceKind, tokens: float, longest: int, *, checkpointed: int = 0, width: int = 2) -> float:
        """The first `checkpointed` layers keep only their output. A value takes `width` bytes."""
        scale = width / 2
        saved = [scale * layer.at(tokens, longest) for layer in self.saved]
        working = scale * max(kind.at(tokens, longest) for kind in self.working)
        one_input = scale * self.layer_input.at(tokens, longest)
        logits = self.vocabulary * tokens
        head = _HEAD_ROWS * one_input + (
            _WHOLE_LOGIT_BYTES * logits
            if self.whole_logits
            else _CHUNK_LOGIT_BYTES * min(logits, _CHUNK_LOGITS[device])
        )
        at_the_end = sum(saved[checkpointed:]) + max(head, working)
        made_again = max(saved[:checkpointed], default=0) + working
        return scale * self.shared.at(tokens, longest) + checkpointed * one_input + max(at_the_end, made_again)
