"""A user's MoE whose experts are modules of their own, and whose head reads the embeddings' weight directly."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, experts):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(experts))

    def forward(self, hidden, input_ids):
        output = hidden
        for number in (input_ids % len(self.experts)).unique().tolist():
            chosen = input_ids % len(self.experts) == number
            output = output + chosen[..., None] * self.experts[number](hidden).tanh()
        return output


class RoutedModel(nn.Module):
    def __init__(self, vocab_size, width, experts):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, experts) for _ in range(2))

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = block(hidden, input_ids)
        return (functional.linear(hidden, self.embed.weight) / 8,)


def build(config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return RoutedModel(**config)
