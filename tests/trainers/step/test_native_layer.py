"""A decoder layer in one native call, against plain transformers."""

import copy
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, GraniteConfig

from mixtune_trainers.step import linear
from mixtune_trainers.step.layer import plain_layer
from mixtune_trainers.step.native import layer as native_layer
from mixtune_trainers.step.native.kernels import native
from mixtune_trainers.step.native.library import Library
from mixtune_trainers.step.shortcuts import Shortcut
from mixtune_trainers.step.step import MicroBatch, Step, StepConfig
from tests.support.models import tiny_model
from tests.trainers.step.builds import FLAGS, each_build, needs_native
from tests.trainers.step.reference import (
    assert_same,
    example,
    examples,
    plain_results,
    relative_error,
    step_results,
    with_lora,
)

pytestmark = needs_native
ALL = frozenset(Shortcut)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the native calls. An Intel CPU would keep torch's products, and so not run whole layers."""
    capabilities = {**torch.cpu.get_capabilities(), "cpu_name": ""}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    counted, call = Counter(), Library.call
    monkeypatch.setattr(Library, "call", lambda own, name, *rest: (counted.update([name]), call(own, name, *rest)))
    return counted


def step_of(model, flags=FLAGS, dtype=torch.float32, shortcuts=ALL, **settings):
    return Step(copy.deepcopy(model), StepConfig(shortcuts, dtype, kernels=native.__wrapped__(flags), **settings))


def only(model, *parts):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))
    return model


TUNINGS = {
    "full": lambda model: model,
    "lora": with_lora,
    "some adapters": lambda model: with_lora(
        model, target_modules=["k_proj", "v_proj", "up_proj"], rank_pattern={"v_proj": 6}
    ),
    "only B": lambda model: only(with_lora(model), "lora_B"),
    "only norms": lambda model: only(model, "norm"),
}


@each_build
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_it_gives_the_gradients_of_plain_transformers(flags, dtype, tuning, activation, calls):
    sizes = {"hidden_size": 36, "intermediate_size": 70, "head_dim": 12, "num_hidden_layers": 3}
    model = TUNINGS[tuning](tiny_model(hidden_act=activation, **sizes))
    found, expected = step_results(step_of(model, flags, dtype), examples()), plain_results(model, examples())
    assert calls["layer_forward"] == calls["layer_backward"] == 2  # The last layer's MLP runs only at targets.
    if dtype == torch.float32:
        assert_same(found, expected)
    else:
        assert max(relative_error({0: found[1][name]}, {0: exact}) for name, exact in expected[1].items()) < 0.05


@each_build
def test_a_wide_layer_does_not_depend_on_the_threads(flags, dtype, threads):
    """Its sums have several blocks and parts, and with more threads than cores some need help."""
    model, batch = with_lora(tiny_model(intermediate_size=2200)), [example(1100, range(900, 1100), seed=1)]
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append(step_results(step_of(model, flags, dtype, ALL - {Shortcut.LAST_LAYER}), batch)[1])
    assert all(relative_error(other, results[0]) == 0 for other in results)
    assert relative_error(results[0], plain_results(model, batch)[1]) < (1e-5 if dtype == torch.float32 else 0.05)


def test_with_checkpointing_and_with_the_adapters_off(calls):
    model = with_lora(tiny_model())
    step = step_of(model, activation_checkpointing=True)
    assert_same(step_results(step, examples()), plain_results(model, examples()))
    assert (calls["layer_forward"], calls["layer_backward"]) == (2, 1)
    with torch.no_grad(), step.model.disable_adapter():
        found = step(MicroBatch(examples())).log_probs
    assert calls["layer_forward"] == 3
    torch.testing.assert_close(found, Step(tiny_model(), StepConfig())(MicroBatch(examples())).log_probs)


@pytest.mark.parametrize(("window", "whole"), [(73, 0), (74, 1)])
def test_a_window_that_hides_a_key_is_left_to_the_blocks(window, whole, calls):
    model = with_lora(tiny_model("mistral", sliding_window=window))
    assert_same(step_results(step_of(model), examples()), plain_results(model, examples()))
    assert calls["layer_forward"] == whole


@pytest.mark.parametrize("case", ["bias", "dropout", "lora dropout", "odd rank", "unchecked", "workers", "long"])
def test_what_else_is_left_to_the_blocks(case, calls, monkeypatch):
    config = {"bias": {"mlp_bias": True}, "dropout": {"attention_dropout": 0.1}}.get(case, {})
    lora = {"lora dropout": {"lora_dropout": 0.1}, "odd rank": {"r": 3}}.get(case, {})
    if case == "workers":
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    if case == "long":
        monkeypatch.setattr(native_layer, "CPU_ROWS", 100)
    shortcuts = ALL - {Shortcut.SELF_ATTENTION} if case == "unchecked" else ALL
    step_results(step_of(with_lora(tiny_model(**config), **lora), shortcuts=shortcuts).train(), examples())
    assert calls["norm"]
    assert not calls["layer_forward"]


def test_a_watcher_still_sees_every_projection():
    step, seen = step_of(with_lora(tiny_model())), set()
    with torch.no_grad(), linear.watched_by(lambda _x, modules: seen.update(modules)):
        step(MicroBatch(examples()))
    assert len(seen) == 2 * 7


@pytest.mark.parametrize(("multiplier", "is_plain"), [(1.0, True), (0.9, False)])
def test_a_layer_that_scales_its_blocks_is_not_plain(multiplier, is_plain):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(GraniteConfig(residual_multiplier=multiplier, **sizes)).eval()
    layer = model.model.layers[0]
    before = list(layer.named_modules())
    assert (plain_layer(layer) is not None) == is_plain
    assert list(layer.named_modules()) == before
    assert not layer.training
