"""The count of activations, against a tally of the whole pass."""

import json

import pytest
import torch

from benchmarks.families import MODELS, config_of, random_model
from mixtune_trainers.sizing import choose
from mixtune_trainers.sizing.activations import Growth
from mixtune_trainers.sizing.count import count_activations
from mixtune_trainers.sizing.devices import GIB, described, local_devices
from mixtune_trainers.sizing.fake import FakeStep, Tally
from mixtune_trainers.step.check import check_shortcuts
from tests.support.models import tiny_config
from tests.support.training import job


@pytest.mark.parametrize(
    ("name", "lora"),
    [("gpt-oss-20b", True), ("Llama 3.1 8B", False), pytest.param("Qwen3.5 9B", True, marks=pytest.mark.slow)],
)
def test_the_estimate_is_within_15_percent_of_the_whole_pass_at_another_length(name, lora):
    model = random_model(MODELS[name] | {"num_hidden_layers": 5}, torch.device("meta"), torch.float32, lora=lora)
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)
    activations, shortcuts = count_activations(model, "gpu", flash=True), check_shortcuts(model).accepted
    tokens = 1536 if "Qwen" in name else 12288
    for checkpointed in (0, 5):
        tally = Tally()
        FakeStep(model, "gpu", shortcuts, flash=True, checkpointing=bool(checkpointed)).run([tokens], tally)
        estimate = activations.peak("gpu", tokens, tokens, checkpointed=checkpointed)
        assert estimate == pytest.approx(tally.take_peak(), rel=0.15)


def test_the_tally_counts_each_storage_once_and_while_it_lives():
    outside = torch.zeros(1000)
    with Tally() as tally:
        made = outside.view(10, 100).T + 1
        view = made[2:].add_(1)
        del made
        assert tally.live == 4000
        view = view.double()
    assert (tally.live, tally.take_peak(), tally.take_peak()) == (7840, 11840, 7840)


def test_scores_that_are_all_kept_grow_with_the_square_of_an_example():
    growth = Growth.through(100, 5 * 100 + 100**2, 5 * 200 + 200**2)
    assert growth.at(3000, 1000) == pytest.approx(3 * (5 * 1000 + 1000**2))


def test_only_a_job_that_memory_could_matter_to_waits_for_a_count(tmp_path, monkeypatch):
    counted = []
    monkeypatch.setattr(choose, "count_activations", lambda *given, **settings: counted.append(given))
    monkeypatch.setattr(choose, "_counts", {})
    tiny_config().save_pretrained(tmp_path / "tiny")
    choose.choose_layout(job(tmp_path / "tiny", max_length=2048), local_devices("cpu"), 1)
    assert not counted
    config_of(MODELS["Llama 3.1 8B"] | {"num_hidden_layers": 2}).save_pretrained(tmp_path / "large")
    for hardware in ("1xH100", "1x24GB"):
        choose.choose_layout(job(tmp_path / "large", max_length=2048), described(hardware), 1)
    assert len(counted) == 1


def test_gpt_oss_as_published_is_planned_for_a_small_gpu_with_its_experts_in_four_bits(tmp_path):
    config = MODELS["gpt-oss-20b"] | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = job(tmp_path, tune={"quantize": "4bit"}, max_length=2048)
    sizing = choose.choose_layout(spec, described("1x24GB"), 1)
    assert sizing.layout.offload == "none"
    assert sizing.frozen_parameters / 2 < sizing.memory_bytes < 24 * GIB
