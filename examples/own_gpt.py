"""A language model that knows nothing of transformers, to stand for yours in `own_model.yaml`.

mixtune needs only `build`, and a `forward` that takes `input_ids` and returns a tuple that starts with logits.
It has 108M parameters with {"vocab_size": 29_440, "width": 768, "heads": 12, "layers": 12, "block_size": 512}.
"""

from types import SimpleNamespace

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden):  # [batch, length, width]
        projected = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [batch, heads, length, width / heads]
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.mlp_norm(hidden))


class OwnGPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.places = nn.Embedding(config.block_size, config.width)
        self.blocks = nn.Sequential(*(Block(config.width, config.heads) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.out = nn.Linear(config.width, config.vocab_size, bias=False)
        self.tokens.weight = self.out.weight

    def forward(self, input_ids):
        places = self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        hidden = self.norm(self.blocks(self.tokens(input_ids) + places))
        return self.out(hidden), hidden


def build(config):
    return OwnGPT(SimpleNamespace(**config))
