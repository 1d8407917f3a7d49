from pathlib import Path

import pytest
import torch

from examples.own_gpt import build
from mixtune.spec import load_spec

EXAMPLES = Path(__file__).parents[2] / "examples"
SPECS = sorted(set(EXAMPLES.rglob("*.yaml")) - set(EXAMPLES.rglob("runtime-env*.yaml")))  # Those are Ray's.


@pytest.mark.parametrize("file", SPECS, ids=lambda file: file.name)
def test_every_shipped_spec_parses(file):
    assert load_spec(file).sources


def test_the_example_module_has_the_size_that_it_claims():
    with torch.device("meta"):
        module = build({"vocab_size": 29_440, "width": 768, "heads": 12, "layers": 12, "block_size": 512})
    assert round(sum(parameter.numel() for parameter in module.parameters()) / 1e6) == 108
