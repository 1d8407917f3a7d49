"""Models on which a shortcut would be silently wrong, and the check must notice."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitNetQuantConfig, LlamaForCausalLM
from transformers.integrations.bitnet import replace_with_bitnet_linear

from mixtune.errors import UserError
from mixtune_trainers.step import check, kernels
from mixtune_trainers.step.build import build_step
from mixtune_trainers.step.check import check_shortcuts
from mixtune_trainers.step.miniature import miniature
from mixtune_trainers.step.shortcuts import Shortcut
from tests.support.models import HYBRID, VOCAB_SIZE, tiny_config, tiny_model
from tests.trainers.step.reference import assert_same, examples, plain_results, step_results, with_lora

CPU = torch.device("cpu")


def empty(arch, **config):
    """At its real size, without weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(arch, **config))


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "factor": 8.0}


@pytest.mark.parametrize(
    ("arch", "config", "refused"),
    [
        ("qwen3", {}, set()),
        ("granite", {"logits_scaling": 8.0}, set()),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, {Shortcut.PACKING}),
        (
            "llama",
            {"head_dim": 64, "rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 256}},
            set(),
        ),
        ("gpt_oss", {}, set()),
        ("olmo", {"clip_qkv": 8.0}, {Shortcut.SELF_ATTENTION}),
        ("smollm3", {}, {Shortcut.SELF_ATTENTION}),
    ],
    ids=["q and k norms", "scaled logits", "dynamic rope", "long rope", "sinks", "clipping", "every 4th without rope"],
)
def test_exactly_the_wrong_shortcuts_are_refused_at_real_sizes(arch, config, refused):
    verdict = check_shortcuts(empty(arch, num_hidden_layers=8, **config), CPU)
    assert set(verdict.refused) == refused
    assert not verdict.accepted & refused


def test_the_copy_of_a_huge_model_is_small_and_has_every_kind_of_layer():
    kinds = ["full_attention"] * 5 + ["sliding_attention"] * 3
    small = miniature(empty("qwen2", hidden_size=8192, num_attention_heads=64, num_hidden_layers=8, layer_types=kinds))
    assert small.config.layer_types == kinds[:6]
    assert sum(parameter.numel() for parameter in small.parameters()) < 10_000_000


class Ternary(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        quantization = BitNetQuantConfig(linear_class="autobitlinear", quantization_mode="online")
        replace_with_bitnet_linear(self, ["lm_head"], quantization)
        self.to_empty(device=self.lm_head.weight.device)
        self.model.rotary_emb = type(self.model.rotary_emb)(config)
        for parameter in self.parameters():
            torch.nn.init.ones_(parameter)


def test_quantisers_in_a_models_own_code_do_not_cost_it_the_shortcuts():
    with torch.device("meta"):
        # Layers that all differ are all in the copy, and among so many activations some round the other way.
        model = Ternary(AutoConfig.for_model("llama", num_hidden_layers=8, layer_kinds=list(range(8))))
    assert check_shortcuts(model).refused == {}


class SquashedLogits(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = torch.asinh(output.logits)
        return output


class Uncopyable(LlamaForCausalLM):
    def __init__(self, config):
        assert config.vocab_size == VOCAB_SIZE, "the vocabulary is fixed"
        super().__init__(config)


@pytest.mark.parametrize(
    ("kind", "notice"),
    [(SquashedLogits, "making logits only at targets: in a trial"), (Uncopyable, "the vocabulary is fixed")],
)
def test_a_models_own_code_trains_as_written_and_a_notice_says_what_was_left_out(kind, notice):
    torch.manual_seed(0)
    model = kind(tiny_config())
    step = build_step(copy.deepcopy(model), dtype=torch.float32)
    assert notice in step.notices[0]
    assert_same(step_results(step, examples()), plain_results(model, examples()))


def test_a_model_that_cannot_be_packed_cannot_be_split():
    with pytest.raises(UserError, match="cannot be split") as refusal:
        build_step(tiny_model(HYBRID), dtype=torch.float32, sequence=SimpleNamespace(rank=0, size=2, group=None))
    assert refusal.value.param == "compute.sequence_parallel"


def test_the_check_draws_no_random_numbers():
    model = tiny_model()
    before = torch.get_rng_state()
    check_shortcuts(model, CPU)
    assert torch.equal(before, torch.get_rng_state())


def test_without_a_working_compiler_the_eager_kernels_stay(monkeypatch):
    def compiled(_device):
        raise RuntimeError("No working C++ compiler found\nmore lines")

    monkeypatch.setattr(check, "compiled", compiled)
    step = build_step(tiny_model(), dtype=torch.float32, compile=True)
    assert step.settings.kernels is kernels.EAGER
    assert "compiled kernels: RuntimeError: No working C++ compiler found. " in step.notices[0]


@pytest.mark.slow
def test_torchs_compiled_kernels_give_the_plain_gradients(monkeypatch):
    monkeypatch.setattr(check, "cpu_flags", lambda: None)
    model = with_lora(tiny_model())
    step = build_step(copy.deepcopy(model), dtype=torch.float32, compile=True)
    assert step.notices == []
    first, *rest = examples()
    assert_same(step_results(step, rest, [], [first]), plain_results(model, [*rest, first]))
