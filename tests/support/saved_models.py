"""Fixtures and shortcuts for tests of loading and export."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mixtune.spec import ModelSpec, TuneSpec
from mixtune_data.store import load_held_out
from mixtune_trainers.models.build import build_model
from tests.support.models import save_tiny_model
from tests.support.own_model import FACTORY, save_own_model

TOKENS = torch.randint(3, 380, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def eager():
    """transformers' own ternary layers, our reference, would be compiled."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(arch, **config)` is a tiny model's folder. Tests share it: copy it before changing it."""
    return functools.cache(
        lambda arch="llama", **config: save_tiny_model(tmp_path_factory.mktemp(arch), arch, **config)
    )


@pytest.fixture
def own(tmp_path):
    """The spec of a user's own module, and that module."""
    file = tmp_path / "own.pt"
    module = save_own_model(file)
    return ModelSpec(factory=FACTORY, weights=str(file), weights_key="model_state", config_key="model_config"), module


def built(model, *, dtype=torch.float32, seed=0, sharding=None, **tune):
    spec = model if isinstance(model, ModelSpec) else ModelSpec(path=str(model))
    return build_model(spec, TuneSpec(**tune), dtype=dtype, device="cpu", seed=seed, sharding=sharding)


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS)[0]


def held_out_loss(model, run_folder, source="client"):
    return mean_loss(model, load_held_out(run_folder)[source])


def mean_loss(model, examples):
    """One example at a time, through the model's own forward pass."""
    losses = []
    for example in examples:
        ids, targets = torch.tensor(example.input_ids).long(), torch.tensor(example.loss_mask)
        with torch.no_grad():
            predictions = model(ids[None])[0][0, :-1][targets[1:]]
        losses += torch.nn.functional.cross_entropy(predictions, ids[targets], reduction="none").tolist()
    return sum(losses) / len(losses)


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
