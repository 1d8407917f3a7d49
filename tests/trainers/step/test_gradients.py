import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mixtune.errors import UserError
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_data.batch import Example
from mixtune_trainers.models.build import build_model
from mixtune_trainers.step import attention, log_probs, mlp, products
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig
from tests.support.models import ARCHITECTURES, HYBRID, VOCAB_SIZE, save_tiny_model, tiny_model
from tests.trainers.step.reference import (
    assert_same,
    example,
    example_losses,
    examples,
    gradients,
    plain_log_probs,
    plain_results,
    relative_error,
    step_results,
    with_lora,
)


def tuned(model, dtype=torch.float32, **settings):
    return build_step(copy.deepcopy(model), dtype=dtype, **settings)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_losses_and_gradients_equal_plain_transformers(arch, method, monkeypatch):
    # Weights stay ternary. Rounding activations would make the result depend on the last bit of this CPU's sums.
    monkeypatch.setattr("transformers.integrations.bitnet.ActQuant.apply", lambda activations: activations)
    model = tiny_model(arch)
    if method == "lora":
        model = with_lora(model, **({"target_modules": ["q_b_proj", "kv_proj"]} if arch == "deepseek_v4" else {}))
    step = tuned(model).eval()
    assert len(step.notices) == (arch in (HYBRID, "deepseek_v4"))  # Its attention is gated; DeepSeek's MLP clamps.
    assert Shortcut.PACKING in step.shortcuts
    assert_same(step_results(step, examples()), plain_results(model, examples()))


@pytest.mark.parametrize("arch", ["llama", "gemma2", "deepseek_v4", HYBRID])
def test_changing_one_example_leaves_its_neighbour_alone(arch):
    step = tuned(tiny_model(arch)).eval()
    second = example(30, range(1, 30), seed=9)
    with torch.no_grad():
        before, after = (
            example_losses(step(MicroBatch(batch)), batch)
            for batch in ([example(19, range(1, 19), seed=seed), second] for seed in (1, 2))
        )
    assert abs(before[0] - after[0]) > 0.1
    assert abs(before[1] - after[1]) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_layout_of_micro_batches_does_not_matter(checkpointing, monkeypatch):
    monkeypatch.setattr(log_probs, "CPU_CHUNK_LOGITS", 7 * VOCAB_SIZE)
    monkeypatch.setattr(mlp, "CPU_ROWS", 50)
    monkeypatch.setattr(attention, "KEEP_UP_TO", 50)
    model = tiny_model(tie_word_embeddings=True).train()
    first, *rest = examples()
    step = tuned(model, activation_checkpointing=checkpointing)
    assert_same(step_results(step, [first], [], rest), plain_results(model, examples()))


@pytest.mark.parametrize("head", ["tied", "capped", "with a bias", "with an adapter", "without shortcuts"])
def test_alternatives_have_the_log_probabilities_and_gradients_of_plain_transformers(head, monkeypatch):
    monkeypatch.setattr(log_probs, "CHOSEN_LOGITS", 50)
    model = tiny_model("gemma2" if head == "capped" else "llama", tie_word_embeddings=head == "tied").eval()
    if head == "with a bias":
        model.lm_head.bias = nn.Parameter(torch.randn(model.lm_head.out_features))
    if head == "with an adapter":
        model = with_lora(model, target_modules=["k_proj", "lm_head"])
    step = Step(copy.deepcopy(model), StepConfig()) if head == "without shortcuts" else tuned(model).eval()
    assert (Shortcut.CHUNKED_LOSS in step.shortcuts) == (head != "without shortcuts")
    batch, expected, chance = [], [], np.random.default_rng(0)
    for one, count in zip(examples(), (2, 0, 3, 0), strict=True):
        others = chance.integers(0, VOCAB_SIZE, (one.loss_tokens, count), np.int32)
        batch.append(replace(one, alternatives=others) if count else one)
        labels = torch.tensor(np.c_[one.input_ids[one.loss_mask], others]).long()
        logits = model(torch.tensor(one.input_ids[None, :-1]).long()).logits[0, one.loss_mask[1:]]
        expected.append(logits.log_softmax(-1).gather(1, labels).flatten())
    found, expected = step(MicroBatch(batch)).log_probs, torch.cat(expected)
    for values in (found, expected):
        (values * torch.linspace(-1, 2, len(values))).mean().backward()
    assert_same((found, gradients(step.model)), (expected, gradients(model)))


def test_a_head_with_an_adapter_makes_logits_once_for_a_target_and_its_alternatives():
    step = tuned(with_lora(tiny_model("llama", tie_word_embeddings=False), target_modules=["lm_head"])).eval()
    batch = [replace(one, alternatives=np.ones((one.loss_tokens, 15), np.int32)) for one in examples()]
    flops = []
    for own in (examples(), batch):
        with FlopCounterMode(display=False) as counter:
            step(MicroBatch(own))
        flops.append(counter.get_total_flops())
    assert flops[1] == flops[0] > 0


def test_a_half_precision_head_gives_the_same_in_parts(monkeypatch):
    step = tuned(tiny_model("gemma2"), torch.bfloat16).eval()
    whole = step_results(step, examples())
    step.zero_grad()
    monkeypatch.setattr(log_probs, "CPU_CACHED_VALUES", 3 * VOCAB_SIZE)
    monkeypatch.setattr(products, "CPU_CACHED_VALUES", 3 * VOCAB_SIZE)
    assert_same(step_results(step, examples(), []), whole)


@pytest.mark.parametrize("arch", ["llama", "qwen3_moe", HYBRID])
def test_a_filler_gives_every_parameter_a_gradient_of_zero(arch):
    step = tuned(tiny_model(arch).train())
    output = step(MicroBatch([]))
    (output.balancing - output.log_probs.sum()).backward()
    assert output.log_probs.shape == (0,)
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in step.parameters())


def test_repeated_examples_and_examples_inside_others_all_count():
    long = example(40, range(1, 40), seed=1)
    batch = [long, example(20, range(12, 20), seed=2, beginning=long.input_ids[:20]), long]
    model = tiny_model("mistral")
    assert_same(step_results(tuned(model), batch), plain_results(model, batch))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 1},
        {"target_modules": ["k_proj", "lm_head"], "use_rslora": True},
        {"use_dora": True},
    ],
    ids=["some layers", "the head", "dora"],
)
def test_other_adapters_equal_peft(settings):
    model = with_lora(tiny_model(attention_bias=True, mlp_bias=True), **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name or "embed_tokens" in name:
            parameter.requires_grad_()
    assert_same(step_results(tuned(model), examples()), plain_results(model, examples()))


def test_adapter_dropout_equals_peft_and_survives_checkpointing():
    model = with_lora(tiny_model(), lora_dropout=0.3, target_modules=["q_proj", "v_proj"]).train()
    batch = [example(30, range(1, 30), seed=1)]
    step = tuned(model, activation_checkpointing=True)
    step.shortcuts -= {Shortcut.TRIMMING}  # The same rows as PEFT's draw the same masks.
    torch.manual_seed(1)
    found = step_results(step, batch)
    torch.manual_seed(1)
    assert_same(found, plain_results(model, batch))


def test_adapters_on_a_four_bit_base_equal_peft(tmp_path):
    folder = ModelSpec(path=str(save_tiny_model(tmp_path, hidden_size=64)))
    model, twin = (
        build_model(folder, TuneSpec(quantize="4bit"), dtype=torch.float32, device="cpu", seed=0) for _ in range(2)
    )
    found = step_results(build_step(twin, dtype=torch.float32), examples())
    assert_same(found, plain_results(model, examples()))


def test_attention_dropout_applies_only_in_training():
    step = tuned(tiny_model("mistral", attention_dropout=0.5))
    batch = MicroBatch(examples())
    assert step.eval()(batch).log_probs.sum() == step(batch).log_probs.sum()
    assert step.train()(batch).log_probs.sum() != step(batch).log_probs.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", ["llama", "gemma2", "gpt2"])
def test_fp32_adapters_and_embeddings_train_on_a_half_precision_base(arch, dtype):
    model = with_lora(tiny_model(arch))
    model.get_input_embeddings().requires_grad_()
    half = copy.deepcopy(model)
    for parameter in half.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    losses, found = step_results(build_step(half, dtype=dtype), examples())
    expected_losses, expected = plain_results(model, examples())
    assert all(gradient.dtype == torch.float32 for gradient in found.values())
    assert relative_error(found, expected) < 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(losses, expected_losses, rtol=0.01, atol=0)


@pytest.mark.parametrize("arch", ["qwen3_moe", "deepseek_v4", "bitnet", HYBRID, "gemma3"])
def test_the_other_architectures_run_in_bf16(arch):
    """Rounding moves tokens to other experts and ternary levels, so only the loss can be compared."""
    model = tiny_model(arch)
    losses, found = step_results(tuned(model, torch.bfloat16).bfloat16(), examples())
    assert all(gradient.isfinite().all() for gradient in found.values())
    torch.testing.assert_close(losses.sum(), plain_results(model, examples())[0].sum(), rtol=0.02, atol=0)


def test_a_loss_scale_beyond_the_range_of_fp16_gives_finite_gradients():
    step = build_step(tiny_model().half().requires_grad_(False), dtype=torch.float16)
    weight = step.model.model.norm.weight
    weight.data = weight.data.float()
    weight.requires_grad_()
    batch = MicroBatch(examples()[:1])
    (plain,), (scaled,) = (torch.autograd.grad(step(batch).log_probs.sum() * scale, weight) for scale in (1, 2**16))
    torch.testing.assert_close(scaled / 2**16, plain, rtol=0.01, atol=1e-4)


def test_checkpointing_keeps_only_the_inputs_of_layers():
    def saved_numbers(step):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            step(MicroBatch(examples()))
        return sum(sizes)

    model = with_lora(tiny_model(num_hidden_layers=4))
    plain, partly = saved_numbers(tuned(model)), tuned(model, activation_checkpointing=True, kept_layers=2)
    assert saved_numbers(tuned(model, activation_checkpointing=True)) < plain / 5
    assert 0.4 * plain < saved_numbers(partly) < 0.7 * plain
    assert_same(step_results(partly, examples()), plain_results(model, examples()))


class TestBalancingLoss:
    @staticmethod
    def model():
        return tiny_model("qwen3_moe", router_aux_loss_coef=0.5).train()

    @pytest.mark.parametrize("checkpointing", [False, True])
    @pytest.mark.parametrize("micro_batches", [1, 4])
    def test_it_is_the_models_own_and_does_not_grow_with_micro_batches(self, micro_batches, checkpointing):
        model, one = self.model(), example(30, range(1, 30), seed=1)
        step = tuned(model, activation_checkpointing=checkpointing)
        _, found = step_results(step, *[[one] * (4 // micro_batches)] * micro_batches)
        ids = torch.from_numpy(one.input_ids).long()[None]
        model(ids, labels=ids, output_router_logits=True).loss.backward()
        torch.testing.assert_close(found, gradients(model), rtol=0, atol=1e-5)

    def test_it_is_left_out_when_the_router_is_frozen(self):
        model = self.model()
        for layer in model.model.layers:
            layer.mlp.gate.requires_grad_(False)
        assert_same(step_results(tuned(model), examples()), plain_results(model, examples()))

    def test_it_is_never_reported_as_an_examples_loss(self):
        output = tuned(self.model())(MicroBatch(examples()))
        torch.testing.assert_close(example_losses(output, examples()), plain_results(self.model(), examples())[0])
        assert output.balancing > 10


class Recurrent(nn.Module):
    def __init__(self, last_only=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, 16)
        self.blocks = nn.ModuleList(nn.GRU(16, 16, batch_first=True) for _ in range(2))
        self.head = nn.Linear(16, VOCAB_SIZE)
        self.last_only = last_only

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden, _ = block(hidden)
        return self.head(hidden[:, -1:] if self.last_only else hidden), None


def test_a_users_own_module_takes_the_plain_path():
    torch.manual_seed(0)
    model = Recurrent()
    step = tuned(model, activation_checkpointing=True)
    assert step.leaves == list(step.model.blocks)
    assert_same(step_results(step, examples()), plain_results(model, examples()))


def test_a_users_module_that_scores_only_the_last_position_is_refused():
    with pytest.raises(UserError, match=r"returned shape \[1, 1, 384\]"):
        step_results(tuned(Recurrent(last_only=True)), examples())


def test_a_nan_in_the_loss_reaches_the_gradients():
    step = tuned(with_lora(tiny_model()))
    (step(MicroBatch(examples())).log_probs.sum() * np.nan).backward()
    assert all(gradient.isnan().any() for gradient in gradients(step.model).values())


@pytest.mark.parametrize("summed", [False, True], ids=["foreseen", "unforeseen"])
@pytest.mark.parametrize("arch", ["llama", "gemma2", HYBRID])
def test_any_weighing_of_the_log_probabilities_has_the_plain_gradient(arch, summed, monkeypatch):
    monkeypatch.setattr(log_probs, "CPU_CHUNK_LOGITS", 7 * VOCAB_SIZE)
    model = tiny_model(arch)
    step, weights = tuned(model).eval(), torch.randn(84, generator=torch.Generator().manual_seed(0)) / 84
    found = step(MicroBatch(examples(), summed)).log_probs
    (found * weights).sum().backward()
    expected = torch.cat([plain_log_probs(model, one) for one in examples()])
    (expected * weights).sum().backward()
    assert_same((found, gradients(step.model)), (expected, gradients(model)))


def test_a_trained_head_makes_its_logits_once_under_cross_entropy(monkeypatch):
    step = tuned(tiny_model())
    monkeypatch.setattr(log_probs, "_weight_gradient", pytest.fail)
    assert step_results(step, examples())[1]["lm_head.weight"].any()


@pytest.mark.parametrize("settings", [{}, {"lora_dropout": 0.1}, {"use_dora": True}], ids=["lora", "dropout", "dora"])
def test_with_its_adapters_off_the_step_is_the_base_model(settings):
    step = tuned(with_lora(tiny_model(), **settings)).eval()
    base = torch.cat([plain_log_probs(tiny_model(), one) for one in examples()])
    with step.model.disable_adapter():
        torch.testing.assert_close(step(MicroBatch(examples())).log_probs, base, atol=1e-5, rtol=0)
    assert (step(MicroBatch(examples())).log_probs - base).abs().max() > 0.1


def test_a_pairs_prompt_is_computed_once():
    ids = np.random.default_rng(0).integers(3, 300, 60, dtype=np.int32)
    ids[50] = ids[40]
    pair = Example("", ids, ~np.isin(np.arange(60), [*range(41), 50]), branches=(40, 50))
    model = tiny_model()
    step, rows = tuned(model), []
    step.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: rows.append(ids[0].numel()))
    expected = torch.cat([plain_log_probs(model, one) for one in pair.sequences()])
    torch.testing.assert_close(step(MicroBatch([pair])).log_probs, expected, atol=1e-5, rtol=0)
    assert rows == [41 + 8 + 8]
