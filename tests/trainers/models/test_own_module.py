import argparse
import json

import pytest
import torch
from safetensors.torch import save_file

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models.build import skeleton
from tests.support import own_model
from tests.support.own_model import CONFIG, FACTORY
from tests.support.saved_models import built, logits, trainable


def build_and_move(config):
    return own_model.build(config).to("cpu")


@pytest.mark.parametrize("factory", [FACTORY, f"{__name__}:build_and_move"])
def test_the_module_is_built_from_the_stored_config_and_stays_tied(own, factory):
    spec, module = own
    model = built(spec.model_copy(update={"factory": factory}), method="full")
    assert torch.equal(logits(model), logits(module))
    assert model.out.weight is model.tokens.weight
    assert base_model.context_limit(spec) == 128


def test_lora_sits_on_its_linear_layers_but_not_its_head(own):
    spec, module = own
    model = built(spec)
    assert torch.equal(logits(model), logits(module))
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in trainable(model)}
    assert layers == {f"blocks.{block}.{layer}" for block in (0, 1) for layer in ("qkv", "mix", "mlp.0", "mlp.2")}


def test_usual_layouts_need_no_keys(own, tmp_path):
    state = own[1].state_dict()
    torch.save({"model": {f"_orig_mod.{k}": v for k, v in state.items()}, "config": CONFIG}, tmp_path / "compiled.pt")
    del state["out.weight"]
    save_file(state, tmp_path / "with-metadata.safetensors", {"config": json.dumps(CONFIG)})
    for file in ("compiled.pt", "with-metadata.safetensors"):
        assert torch.equal(logits(built(ModelSpec(factory=FACTORY, weights=str(tmp_path / file)))), logits(own[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weights_key": "model"},
            "has no entry 'model'. Set model.weights_key to .* model_state, model_config, epoch",
        ),
        ({"weights_key": None}, "No state dict is at the top .* model_state, model_config, epoch"),
        ({"config_key": None}, "has no entry 'config'. Set model.config_key"),
        ({"config_key": "model_state"}, "not a dict of plain values"),
        ({"weights": "/no/such.pt"}, "/no/such.pt does not exist"),
        ({"weights": __file__}, "no file from torch.save"),
        ({"factory": "no_such_module:build"}, "cannot be imported .*no_such_module"),
        ({"factory": "builtins:len"}, "returned a int"),
    ],
)
def test_a_wrong_setting_is_named(own, change, message):
    with pytest.raises(UserError, match=message):
        skeleton(own[0].model_copy(update=change), TuneSpec())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model_config": CONFIG | {"layers": 1}}, "such as blocks.1.* has no place for"),
        ({"model_config": CONFIG | {"layers": 3}}, "lacks 12 tensors"),
        ({"model_config": {}}, "failed on the config .*vocab_size"),
        ({"arguments": argparse.Namespace(rate=1)}, r"Python objects \(argparse.Namespace\)"),
    ],
)
def test_a_file_that_does_not_fit_the_module_is_refused(own, content, message):
    spec, module = own
    torch.save({"model_state": module.state_dict(), "model_config": CONFIG} | content, spec.weights)
    with pytest.raises(UserError, match=message):
        skeleton(spec, TuneSpec())
