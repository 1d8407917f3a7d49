"""Generation on the step equals that of plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from mixtune_trainers.step import generation, products
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.decoders import can_batch
from mixtune_trainers.step.generation import Request, draw, generate
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig
from tests.support.models import ARCHITECTURES, HYBRID, VOCAB_SIZE, tiny_model
from tests.trainers.step.reference import examples, with_lora

STOPS = frozenset(range(0, VOCAB_SIZE, 11))


def requests(**settings):
    """Two are equal, one is inside them, and one shares their beginning."""
    random = np.random.default_rng(0)
    long = random.integers(3, 250, 22).tolist()
    prompts = [long, [7], long[:12], random.integers(3, 250, 9).tolist(), long, [*long[:10], 5, 6, 7]]
    return [Request(prompt, 6 + 2 * number, seed=number, **settings) for number, prompt in enumerate(prompts)]


def answers(step, asked, stops=STOPS, vocabulary=VOCAB_SIZE):
    made = [[] for _ in asked]
    for index, token in generate(step, asked, stops, vocabulary):
        made[index].append(token)
    return made


def plain_answer(model, request):
    ids = torch.tensor([request.prompt])
    settings = {"max_new_tokens": request.max_tokens, "eos_token_id": sorted(STOPS), "do_sample": False}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return [token for token in output[0, ids.shape[1] :].tolist() if token not in STOPS]


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch != "bitnet"])
def test_answers_in_a_batch_are_those_of_transformers_one_at_a_time(arch):
    model = with_lora(tiny_model(arch)).eval() if arch == "llama" else tiny_model(arch)
    step = build_step(copy.deepcopy(model), dtype=torch.float32, activation_checkpointing=True).eval()
    expected = [plain_answer(model, request) for request in requests()]
    assert len({len(answer) for answer in expected}) > 2
    assert can_batch(step) == (arch not in (HYBRID, "deepseek_v4"))
    assert answers(step, requests()) == expected

    # The model itself still generates, even between the step's two passes.
    output = step(MicroBatch(examples()))
    assert plain_answer(step.model, requests()[0]) == expected[0]
    output.log_probs.sum().backward()


@pytest.mark.parametrize("arch", ["llama", "gemma2"])
def test_a_draw_comes_with_the_likeliest_other_tokens(arch):
    model = tiny_model(arch)
    asked = [replace(one, alternatives=number % 4) for number, one in enumerate(requests(temperature=0.5))]
    made = list(draw(build_step(copy.deepcopy(model), dtype=torch.float32).eval(), asked, STOPS, vocabulary=100))
    assert any(one.token in STOPS for _, one in made)
    for number, request in enumerate(asked):
        draws = [one for index, one in made if index == number]
        logits = model(torch.tensor([[*request.prompt, *(one.token for one in draws[:-1])]])).logits[0, -len(draws) :]
        for one, log_probs in zip(draws, logits.detach().log_softmax(-1)[:, :100], strict=True):
            others = [token for token in log_probs.argsort(descending=True).tolist() if token != one.token]
            assert list(one.alternatives) == others[: request.alternatives]
            scored = [one.token, *one.alternatives] if request.alternatives else []
            np.testing.assert_allclose(one.log_probs, log_probs[scored], atol=1e-4)


def test_no_token_waits_for_cudnn_to_plan_its_attention():
    torch.backends.cuda.enable_cudnn_sdp(True)
    model, allowed = tiny_model(), set()
    model.register_forward_hook(lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled()))
    answers(Step(model, StepConfig()).eval(), requests()[:1])
    assert allowed == {False}


def test_a_token_that_ties_with_others_is_not_its_own_alternative():
    model = tiny_model("llama", tie_word_embeddings=False)
    model.lm_head.weight.data = model.lm_head.weight.data[torch.arange(VOCAB_SIZE) // 4]
    step = build_step(model, dtype=torch.float32).eval()
    for _, one in draw(step, requests(alternatives=3), STOPS, VOCAB_SIZE):
        first = one.token - one.token % 4
        assert sorted([one.token, *one.alternatives]) == list(range(first, first + 4))


def test_a_model_without_our_attention_is_padded(monkeypatch):
    model = tiny_model("mistral")
    monkeypatch.setattr(generation, "BATCH_ROWS", 4)
    assert answers(Step(model, StepConfig()), requests()) == [plain_answer(model, one) for one in requests()]


@pytest.mark.parametrize("size", [100, 512, 700])
def test_the_likeliest_token_is_the_first_of_equals(size):
    logits = torch.randint(300, (200, size), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert generation._likeliest(logits).tolist() == logits.argmax(-1).tolist()


def test_a_sample_follows_its_seed_and_no_other_request():
    step = build_step(tiny_model(), dtype=torch.float32).eval()
    warm = requests(temperature=1.0)
    together = answers(step, warm, stops=(), vocabulary=100)
    assert together == [answers(step, [one], stops=(), vocabulary=100)[0] for one in warm]
    assert together[0] != together[4][: len(together[0])]
    assert max(map(max, together)) < 100


def test_samples_have_the_models_distribution():
    model = tiny_model()
    expected = (model(torch.tensor([[7]])).logits[0, -1, :4] / 0.5).softmax(-1)
    asked = [Request([7], 1, temperature=0.5, seed=seed) for seed in range(2000)]
    drawn = np.ravel(answers(build_step(model, dtype=torch.float32), asked, stops=(), vocabulary=4))
    assert np.bincount(drawn) / 2000 == pytest.approx(expected.tolist(), abs=0.035)


@pytest.mark.parametrize("bias", [False, True])
def test_the_product_for_large_weights_gives_the_same_answers(bias, monkeypatch):
    monkeypatch.setattr(products, "_LARGE_WEIGHT", 0)
    model = with_lora(tiny_model(attention_bias=bias)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    step = build_step(copy.deepcopy(model), dtype=torch.float32).eval()
    with torch.profiler.profile() as profile:
        made = answers(step, requests())
    assert made == [plain_answer(model, request) for request in requests()]
    assert any(event.key == "mkldnn::_linear_pointwise" for event in profile.key_averages())
