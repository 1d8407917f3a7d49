"""Which models cannot have their sequences split, found without their weights."""

from typing import Any

from torch import nn

from mixtune_trainers.sequence.compressed import has_compressed_attention
from mixtune_trainers.step.check import check_shortcuts
from mixtune_trainers.step.shortcuts import Shortcut


def split_obstacle(model: nn.Module, config: Any, degree: int) -> str | None:
    """Why `degree` workers cannot share this model's sequences, if they cannot. `config` is its text config."""
    if has_compressed_attention(model):
        return None
    if config is None:
        return "it is no transformers model, so its attention cannot be replaced"
    mixing = sorted({kind for kind in getattr(config, "layer_types", None) or [] if not _is_softmax_attention(kind)})
    if mixing or getattr(config, "num_attention_heads", None) is None:
        return f"its {' and '.join(mixing) or 'recurrent'} layers carry state from each token to the next"
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % degree:
        return f"its {heads} attention heads cannot be divided among {degree} workers"
    if key_heads % degree and degree % key_heads:
        return f"its {key_heads} key and value heads cannot be divided among {degree} workers"
    if fault := check_shortcuts(model).refused.get(Shortcut.PACKING):
        return f"its attention cannot be replaced ({fault})"
    return None


def _is_softmax_attention(layer_type: str) -> bool:
    return not any(word in layer_type for word in ("linear", "mamba", "conv", "recurrent", "hybrid"))
