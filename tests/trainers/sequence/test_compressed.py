"""The blockwise attention of DeepSeek-V4 against the stock one, which takes one example at a time."""

import pytest
import torch
import torch.distributed as dist

from mixtune_trainers.sequence import compressed
from mixtune_trainers.sequence.compressed import use_blockwise_attention
from tests.support.models import VOCAB_SIZE, tiny_model
from tests.support.ranks import on_ranks


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(compressed, "BLOCK_TOKENS", 13)


def rows(*lengths):
    random = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCAB_SIZE, (length,), generator=random) for length in lengths]


def packed(examples):
    positions = torch.cat([torch.arange(len(example)) for example in examples])
    return {"input_ids": torch.cat(examples)[None], "position_ids": positions[None]}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("workers", "lengths"),
    [(1, (67, 3, 1, 24, 41)), (2, (67, 3, 1, 24, 41)), (3, (90,)), (2, (1, 1))],
    ids=["packed", "packed-split", "long-split", "too-short-to-compress"],
)
def test_logits_and_gradients_are_those_of_the_stock_model(workers, lengths):
    examples = rows(*lengths)
    stock = tiny_model("deepseek_v4")
    logits = torch.cat([stock(input_ids=example[None]).logits[0] for example in examples])
    logits.square().sum().div(logits.numel()).backward()

    def blockwise():
        model = tiny_model("deepseek_v4")
        assert use_blockwise_attention(model, dist.group.WORLD if workers > 1 else None)
        mine = {key: row.chunk(workers, dim=1)[dist.get_rank()] for key, row in packed(examples).items()}
        own_logits = model(**mine).logits[0]
        own_logits.square().sum().div(logits.numel()).backward()
        for gradient in gradients(model).values():
            dist.all_reduce(gradient)
        return own_logits.detach(), gradients(model)

    ranks = on_ranks(workers, blockwise)
    torch.testing.assert_close(torch.cat([own for own, _ in ranks]), logits, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(ranks[0][1], gradients(stock), atol=1e-6, rtol=1e-4)


@torch.no_grad()
def test_an_example_does_not_see_the_one_packed_before_it():
    first, other_first, second = rows(30, 30, 45)
    model = tiny_model("deepseek_v4")

    def change():
        one, other = (model(**packed([before, second])).logits[0, 30:] for before in (first, other_first))
        return (one - other).abs().max()

    assert change() > 0.01  # The stock compressors pool across the border.
    use_blockwise_attention(model)
    assert change() < 1e-5


def test_other_models_are_left_alone():
    assert not use_blockwise_attention(tiny_model("llama"))
