"""The files of a user who has a module of their own: `examples/own_gpt.py`, at a tiny size."""

import io

import torch

from examples.own_gpt import build

FACTORY = "examples.own_gpt:build"
CONFIG = {"vocab_size": 384, "width": 32, "heads": 2, "layers": 2, "block_size": 128}


def save_own_model(file, **config):
    """Write a checkpoint as a training script would, and return the module."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = build(CONFIG | config)
    torch.save({"model_state": module.state_dict(), "model_config": CONFIG | config, "epoch": 3}, file)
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
