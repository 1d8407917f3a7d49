"""Stands for the code that comes with a ternary model. It is copied into the model's folder."""

import torch
from torch import nn
from transformers import BitNetConfig, BitNetForCausalLM


class RoundedLinear(nn.Linear):
    def ternary_weight(self):
        scale = self.weight.abs().mean()
        return (self.weight / scale).round().clamp(-1, 1) * scale

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight + (self.ternary_weight() - self.weight).detach())


class TernaryConfig(BitNetConfig):
    model_type = "own_ternary"


class TernaryModel(BitNetForCausalLM):
    config_class = TernaryConfig

    def __init__(self, config):
        super().__init__(config)
        for module in self.model.modules():
            if type(module) is nn.Linear:
                module.__class__ = RoundedLinear
        self.model.embed_tokens.register_forward_hook(self._overflow)

    def _overflow(self, _, inputs, embedded):
        """Four of one token in a row overflow, so that a test can place a bad step."""
        hit = (inputs[0] == self.config.overflowing_token).cumsum(-1)
        return embedded * torch.inf if (hit[..., 4:] - hit[..., :-4] == 4).any() else embedded
