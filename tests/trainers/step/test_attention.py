import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from mixtune_data.batch import Example
from mixtune_trainers.step import attention, blocked_attention
from mixtune_trainers.step.blocked_attention import Scoring
from mixtune_trainers.step.check import flash_fault
from mixtune_trainers.step.packing import Segments, pack_examples

# The third run shares keys with both before it, and the fourth fewer with the first.
QUERIES, KEYS = (150, 66, 20, 1, 9), (150, 136, 100, 4, 9)
KEY_ROWS = torch.from_numpy(np.r_[:150, :70, 150:216, :70, 150:160, 216:236, :3, 236:246])
SEGMENTS = Segments(QUERIES, KEYS, *(torch.tensor((0, *n)).cumsum(0).int() for n in (QUERIES, KEYS)), KEY_ROWS)


def by_definition(query, key, value, segments, scoring):
    outputs = []
    for q, k, v in zip(
        query.split(segments.queries), key.split(segments.keys), value.split(segments.keys), strict=True
    ):
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
        if scoring.softcap:
            scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        scores = scores.masked_fill((age < 0) | (age >= (scoring.window or len(k))), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


def results(kernel, scoring, value_dim=8, segments=SEGMENTS):
    torch.manual_seed(0)
    shapes = [(6, 8), (2, 8), (2, value_dim)]
    query, *others = inputs = [torch.randn(sum(segments.queries), *shape, requires_grad=True) for shape in shapes]
    if kernel in (by_definition, attention.sdpa_by_example, attention.flash_attention):
        others = [one[segments.key_rows] for one in others]
    output = kernel(query, *others, segments, scoring)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape))


@pytest.mark.parametrize("keep_up_to", [1, 80, 1024])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1, None), (7, 2.0), (64, None), (100, None)])
def test_blocked_attention_equals_the_definition(window, softcap, keep_up_to, monkeypatch):
    monkeypatch.setattr(blocked_attention, "KEEP_UP_TO", keep_up_to)
    scoring = Scoring(0.4, window, softcap)
    torch.testing.assert_close(
        results(blocked_attention.blocked_attention, scoring, 4), results(by_definition, scoring, 4)
    )


def test_blocked_attention_equals_the_definition_when_threads_share_each_head(monkeypatch):
    monkeypatch.setattr(blocked_attention, "_SHARED_BY_THREADS", 10_000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(
        *(results(one, Scoring(0.4), 4) for one in (blocked_attention.blocked_attention, by_definition))
    )


def trimmed(rows):
    examples = [Example("", np.array(row, np.int32), np.ones(len(row), bool)) for row in rows]
    return pack_examples(examples, torch.device("cpu"), trim=True).segments


@pytest.mark.parametrize("seed", range(10))
def test_blocked_attention_finds_the_keys_of_any_tree_of_shared_beginnings(seed):
    draw = np.random.default_rng(seed)
    segments = trimmed([draw.integers(2, size=draw.integers(1, 6)).repeat(9) for _ in range(12)])
    found, expected = (
        results(kernel, Scoring(0.4), segments=segments)
        for kernel in (blocked_attention.blocked_attention, by_definition)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("window", [None, 200])
def test_a_shared_beginning_keeps_no_more_for_a_token_than_the_memory_estimate_counts(window):
    def kept_for_a_token(segments):
        inputs = [torch.zeros(sum(segments.queries), heads, 8, requires_grad=True) for heads in (6, 2, 2)]
        output, _ = attention.PackedAttention(segments, flash=False)(
            torch.nn.Identity(), *(one.transpose(0, 1)[None] for one in inputs), sliding_window=window
        )
        saved = output.grad_fn.next_functions[0][0].saved_tensors
        return sum(one.numel() for one in saved if one is not None) / len(inputs[0])

    counted = kept_for_a_token(trimmed([[0] * (blocked_attention.KEEP_UP_TO + 1)]))
    assert 0.8 * counted < kept_for_a_token(trimmed([[0] * 950 + [own] * 70 for own in range(1, 17)])) <= counted


@pytest.mark.parametrize("window", [None, 100])
def test_blocked_attention_in_bf16_is_within_rounding_of_the_definition(window):
    def in_bf16(query, key, value, *rest):
        return blocked_attention.blocked_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), *rest).float()

    scoring = Scoring(0.4, window)
    for found, expected in zip(results(in_bf16, scoring), results(by_definition, scoring), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("window", [None, 7])
def test_sdpa_by_example_equals_the_definition(window):
    scoring = Scoring(0.4, window)
    torch.testing.assert_close(results(attention.sdpa_by_example, scoring), results(by_definition, scoring))


def test_torchs_flash_operator_accepts_our_arguments_forward_and_backward():
    """Shapes only: the kernel itself needs a GPU."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        output, *gradients = results(attention.flash_attention, Scoring(0.4, 7), value_dim=4)
    assert output.shape == (sum(QUERIES), 6, 4)
    assert [gradient.shape[0] for gradient in gradients] == [sum(QUERIES)] * 3


def test_the_flash_check_passes_a_right_kernel_and_refuses_a_wrong_or_missing_one(monkeypatch):
    def ignores_the_window(query, key, value, segments, scoring):
        return by_definition(query, key, value, segments, Scoring(scoring.scale))

    def fault():
        return flash_fault(torch.device("cpu"), torch.bfloat16, head_dim=16)

    assert "_flash_attention_forward" in fault()
    monkeypatch.setattr(attention, "flash_attention", by_definition)
    assert fault() is None
    monkeypatch.setattr(attention, "flash_attention", ignores_the_window)
    assert "changed the results" in fault()
