import random

import pytest
import torch

from mixtune_trainers.step import attention
from mixtune_trainers.step.batched_attention import batched_attention
from mixtune_trainers.step.blocked_attention import Scoring
from mixtune_trainers.step.packing import Segments
from tests.trainers.step.test_attention import by_definition


def random_pack(seed, shared=(0, 0, 9, 30)):
    """Examples of 1 to 60 tokens, some of which also see a shared beginning."""
    draw = random.Random(seed)
    queries = tuple(draw.randint(1, 60) for _ in range(12))
    keys = tuple(count + draw.choice(shared) for count in queries)
    torch.manual_seed(seed)
    shapes = [(sum(queries), 6, 8), (sum(keys), 2, 8), (sum(keys), 2, 4)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes], Segments(queries, keys, None, None, None)


@pytest.mark.parametrize("seed", range(5))
def test_values_and_gradients_equal_the_definition(seed):
    inputs, segments = random_pack(seed)
    found, expected = batched_attention(*inputs, segments, 0.4), by_definition(*inputs, segments, Scoring(0.4))
    upstream = torch.randn(expected.shape)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (found, expected)))


def test_an_example_that_is_not_finite_spoils_no_other():
    (query, key, value), segments = random_pack(0)
    value = value.detach().index_fill(0, torch.arange(segments.keys[0]), torch.nan)
    assert batched_attention(query, key, value, segments, 0.4)[segments.queries[0] :].isfinite().all()


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 5}, {"softcap": 2.0}])
def test_a_pack_of_short_examples_keeps_its_window_and_cap(settings):
    inputs, segments = random_pack(1, shared=[0])
    by_head = [tensor.transpose(0, 1)[None] for tensor in inputs]
    found, _ = attention.PackedAttention(segments, flash=False)(torch.nn.Identity(), *by_head, scaling=0.4, **settings)
    scoring = Scoring(0.4, settings.get("sliding_window"), settings.get("softcap"))
    torch.testing.assert_close(found[0], by_definition(*inputs, segments, scoring))
