"""Ulysses sequence parallelism: workers hold parts of a pack, and trade them for heads around attention."""

import functools
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor, nn
from torch.nn import functional

from mixtune_trainers.step.attention import Attend


class Ulysses:
    """The `size` consecutive ranks that share this worker's examples. Creating it is a collective of all ranks.

    DeepSpeed's engine is not told of these groups. Each rank's loss covers its own tokens and the exchanges are
    differentiable, so the sum of all ranks' gradients is the step's gradient, just as with data parallelism alone.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.group: dist.ProcessGroup = dist.new_subgroups(size)[0]
        self.rank = self.group.rank()

    def attention(self, core: Attend) -> Attend:
        """Wrap a transformers attention function, which then sees the whole pack and this worker's heads."""

        @functools.cache
        def exchange(heads: int, key_heads: int, head_size: int) -> Any:
            return UlyssesSPAttentionHF(
                core, 1, heads, head_size, key_heads, 1, self.group, seq_length_is_variable=True
            )

        def attend(
            module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
        ) -> tuple[Tensor, None]:
            _, heads, tokens, head_size = query.shape
            value_size = value.shape[-1]
            if value_size < head_size:  # Latent attention has narrower values, which the exchange does not take.
                value = functional.pad(value, (0, head_size - value_size))
            if kwargs.get("position_ids") is None:  # The exchange insists on them; not every model passes them on.
                kwargs["position_ids"] = query.new_zeros(1, tokens)
            if kwargs.get("s_aux") is not None:  # One sink a head.
                kwargs["s_aux"] = kwargs["s_aux"].chunk(self.size)[self.rank]
            output, _ = exchange(heads, key.shape[1], head_size)(module, query, key, value, attention_mask, **kwargs)
            return output.view(1, tokens, heads, head_size)[..., :value_size].contiguous(), None

        return attend
