import random

import pytest
import torch

from mixtune_trainers.step import attention
from mixtune_trainers.step.batched_attention import batched_attention, suits_batching
from mixtune_trainers.step.blocked_attention import Scoring
from mixtune_trainers.step.packing import Segments
from tests.trainers.step.test_attention import by_definition, trimmed


def random_pack(seed):
    """Examples of 1 to 60 tokens, some of which also see a shared beginning."""
    draw = random.Random(seed)
    queries = tuple(draw.randint(1, 60) for _ in range(12))
    keys = tuple(count + draw.choice([0, 0, 9, 30]) for count in queries)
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
    segments = trimmed([[n % 3] * 20 + [n] * (2 + 3 * n) for n in range(3, 15)])
    assert suits_batching(segments)
    torch.manual_seed(0)
    query, key, value = inputs = [torch.randn(sum(segments.queries), *shape) for shape in [(6, 8), (2, 8), (2, 4)]]
    by_head = [tensor.transpose(0, 1)[None] for tensor in inputs]
    found, _ = attention.PackedAttention(segments, flash=False)(torch.nn.Identity(), *by_head, scaling=0.4, **settings)
    scoring = Scoring(0.4, settings.get("sliding_window"), settings.get("softcap"))
    expected = by_definition(query, key[segments.key_rows], value[segments.key_rows], segments, scoring)
    torch.testing.assert_close(found[0], expected)
