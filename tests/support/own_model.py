"""A user's own language model, which knows nothing of transformers, and the files that such a user has."""

import io
from types import SimpleNamespace

import torch
from torch import nn

FACTORY = "tests.support.own_model:build"
CONFIG = {"vocab_size": 384, "width": 32, "layers": 2, "block_size": 128}


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.mlp = nn.Sequential(nn.Linear(config.width, 64), nn.GELU(), nn.Linear(64, config.width))
        self.register_buffer("visible", torch.ones(config.block_size, config.block_size).tril().bool(), False)

    def forward(self, hidden):
        length = hidden.shape[1]
        query, key, value = self.qkv(self.norm(hidden)).chunk(3, -1)
        hidden = hidden + nn.functional.scaled_dot_product_attention(query, key, value, self.visible[:length, :length])
        return hidden + self.mlp(hidden)


class OwnModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.places = nn.Embedding(config.block_size, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.out = nn.Linear(config.width, config.vocab_size, bias=False)
        self.tokens.weight = self.out.weight

    def forward(self, input_ids):
        places = self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        return self.out(self.blocks(self.tokens(input_ids) + places)), None


def build(config):
    return OwnModel(SimpleNamespace(**config))


def save_own_model(file, **config):
    """Write a checkpoint as a training script would, and return the module."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = build(CONFIG | config)
    torch.save({"net": module.state_dict(), "settings": CONFIG | config, "epoch": 3}, file)
    return module


def save_sentencepiece(file, texts):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=CONFIG["vocab_size"],
        byte_fallback=True,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    file.write_bytes(model.getvalue())
