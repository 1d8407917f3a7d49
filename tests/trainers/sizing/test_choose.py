"""The `auto` settings for models of real sizes, from their configs alone."""

import functools
import re
from unittest import mock

import pytest
from transformers import AutoConfig

from mixtune.errors import UserError
from mixtune.spec import ModelSpec, TuneSpec
from mixtune_trainers.models.build import skeleton
from mixtune_trainers.sizing.choose import choose_layout
from mixtune_trainers.sizing.devices import GIB, described, kernel_fault, local_devices, of_accelerator
from mixtune_trainers.sizing.layout import Devices
from tests.support.models import HYBRID, tiny_config
from tests.support.training import job

LLAMAS = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "70B": (8192, 28672, 80, 64, 8, 128256),
}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        sizes = dict(zip((*SIZES, "vocab_size"), LLAMAS.get(name, ()), strict=False))
        (AutoConfig.for_model("llama", **sizes) if sizes else tiny_config(name)).save_pretrained(path)
        return path

    @functools.cache
    def empty(name, method):
        return skeleton(ModelSpec(path=str(folder(name))), TuneSpec(method=method))

    def chosen(model, hardware, method="full", settings=None, workers=None, begin_alike=False, **compute):
        devices = described(hardware) if isinstance(hardware, str) else hardware
        workers = workers or devices.count
        spec = job(folder(model), tune={"method": method}, max_length=2048, batch_tokens=1_000_000)
        changes = {f"compute.{key}": value for key, value in compute.items()} | {"compute.workers": workers}
        spec = spec.changed(changes | (settings or {}))
        return choose_layout(spec, devices, workers, model=empty(model, method), begin_alike=begin_alike)

    return chosen


def cpu(gibibytes=32, *, bf16=False):
    return Devices("cpu", 1, gibibytes * GIB, bf16, "CPU")


def test_precision_follows_what_the_device_can_do(choose):
    hardware = [cpu(), cpu(bf16=True), "1xT4", "1xH100", "1xAMD-Instinct-MI300X-OAM"]
    assert [choose("llama", one).layout.precision for one in hardware] == ["fp32", "bf16", "fp16", "bf16", "bf16"]


def test_a_model_that_fits_easily_gets_the_plainest_layout(choose):
    sizing = choose("8B", "8x80GB", "lora")
    assert (sizing.layout.zero_stage, sizing.layout.offload) == (0, "none")
    assert not sizing.layout.activation_checkpointing
    assert (sizing.trainable_parameters, sizing.frozen_parameters) == (41_943_040, 8_030_261_248)


@pytest.mark.parametrize(
    ("model", "hardware", "stages", "offload"),
    [("8B", "8x80GB", {2}, "none"), ("8B", "1x80GB", {2, 3}, "optimizer"), ("70B", "32x80GB", {3}, "none")],
)
def test_larger_models_are_divided_further(choose, model, hardware, stages, offload):
    sizing = choose(model, hardware)
    assert sizing.layout.zero_stage in stages
    assert sizing.layout.offload == offload
    # Whatever else, 16 bytes for each trained parameter must be somewhere.
    assert (sizing.memory_bytes + sizing.host_memory_bytes) * sizing.layout.workers > 16 * sizing.trainable_parameters
    assert sizing.memory_bytes < 80 * GIB


def test_smaller_micro_batches_come_before_offload(choose):
    layout = choose("135M", "1x5GB", settings={"train.max_length": 256}).layout
    assert (layout.offload, layout.micro_batch_tokens) == ("none", 256)


def test_checkpointing_covers_only_the_layers_that_memory_needs_unless_it_is_asked_for(choose):
    small, large = (choose("8B", f"1x{size}GB", "lora") for size in (24, 28))
    assert large.layout.activation_checkpointing
    assert 0 < small.layout.kept_layers < large.layout.kept_layers < 32
    assert small.memory_bytes < large.memory_bytes <= 0.85 * 28 * GIB
    assert f"but for {large.layout.kept_layers} layers" in large.layout.describe()
    assert choose("8B", "1x28GB", "lora", activation_checkpointing=True).layout.kept_layers == 0


def test_given_settings_are_kept(choose):
    given = {"zero_stage": 3, "precision": "fp16", "micro_batch_tokens": 777, "activation_checkpointing": True}
    layout = choose("llama", "2x80GB", offload=True, compile=True, **given).layout
    assert {key: getattr(layout, key) for key in given} == given
    assert (layout.offload, layout.compile) == ("optimizer", True)


def test_workers_on_one_cpu_node_share_its_memory(choose):
    assert choose("135M", cpu(8), workers=1).layout.zero_stage == 0
    with pytest.raises(UserError, match=r"and has 1\.0 GB"):
        choose("135M", cpu(8), workers=8)


def test_four_bit_weights_are_divided_where_they_must_be(choose):
    large, small = (choose("70B", f"2x{size}GB", "lora", {"tune.quantize": "4bit"}).layout for size in (80, 24))
    assert (large.zero_stage, large.offload, small.zero_stage) == (0, "none", 3)


def test_each_remedy_in_a_refusal_works(choose):
    with pytest.raises(UserError, match="does not fit") as refusal:
        choose("8B", "2x40GB", offload=False)
    remedies = dict(re.findall(r"with ([a-z]+\.\w+): (\w+)", refusal.value.message))
    assert set(remedies) == {"compute.offload", "compute.workers", "tune.method"}
    choose("8B", "2x40GB", offload=remedies["compute.offload"])
    choose("8B", f"{remedies['compute.workers']}x40GB", offload=False)
    choose("8B", "2x40GB", remedies["tune.method"], offload=False)


def test_too_long_a_context_is_refused_with_one_that_fits(choose):
    with pytest.raises(UserError, match="does not fit") as refusal:
        choose("8B", "8x24GB", "lora", {"train.max_length": 131072})
    length = int(re.search(r"train\.max_length: (\d+)", refusal.value.message)[1])
    assert 4096 < length < 131072
    choose("8B", "8x24GB", "lora", {"train.max_length": length})
    assert "compute.sequence_parallel: " in refusal.value.message
    choose("8B", "8x24GB", "lora", {"train.max_length": 131072}, sequence_parallel=8)


def test_offload_is_bounded_by_main_memory(choose):
    def with_main_memory(gibibytes):
        return choose("8B", Devices("gpu", 1, 80 * GIB, True, "H100", host_memory_bytes=gibibytes * GIB)).layout

    assert with_main_memory(512).checkpoint_copy
    assert not with_main_memory(200).checkpoint_copy
    with pytest.raises(UserError, match="does not fit"):
        with_main_memory(64)


def test_offload_needs_zero(choose):
    with pytest.raises(UserError, match="needs ZeRO stage 1"):
        choose("llama", "1x80GB", offload=True, zero_stage=0)


@pytest.mark.parametrize(
    ("model", "degree", "reason"),
    [("135M", 2, "9 attention heads cannot be divided among 2"), (HYBRID, 2, "linear_attention layers carry state")],
)
def test_a_split_that_cannot_be_right_is_refused_with_the_context_that_fits(choose, model, degree, reason):
    with pytest.raises(UserError, match=rf"{reason}.*2,048 tokens fit without it"):
        choose(model, f"{degree}x80GB", sequence_parallel=degree)


@pytest.mark.parametrize(("model", "degree"), [("135M", 3), ("deepseek_v4", 3)])
def test_other_splits_are_accepted(choose, model, degree):
    assert choose(model, "6x80GB", sequence_parallel=degree).layout.data_ranks == 2


@pytest.mark.parametrize(
    ("text", "count", "gibibytes"), [("16x80GB", 16, 80), (" 2 X 40 gb", 2, 40), ("4GB", 1, 4), ("8xh200", 8, 140)]
)
def test_hardware_can_be_described(text, count, gibibytes):
    assert (described(text).count, described(text).memory_bytes) == (count, gibibytes * GIB)


@pytest.mark.parametrize("text", ["", "16x", "0x80GB", "2x0GB", "16x80", "8xZ9000"])
def test_an_unreadable_description_shows_the_form(text):
    with pytest.raises(UserError, match="16x80GB, or 8xH100"):
        described(text)


def test_gpus_that_the_usual_build_has_no_kernels_for_are_not_offered():
    with pytest.raises(UserError, match=r"no kernels for the V100.*8x16GB"):
        described("8xv100")


@pytest.mark.parametrize(("error", "refused"), [("no kernel image is available", True), ("out of memory", False)])
def test_a_gpu_has_to_run_a_kernel_unless_it_is_full(monkeypatch, error, refused):
    monkeypatch.setattr("torch.ones", mock.Mock(side_effect=RuntimeError(f"CUDA error: {error}\nmore")))
    assert (kernel_fault() or "").endswith(f"(CUDA error: {error})") == refused


def test_an_unknown_accelerator_is_not_guessed():
    assert of_accelerator("Z9000", 1) is None


def test_this_node_is_probed():
    assert local_devices("cpu").memory_bytes > GIB
    with pytest.raises(UserError, match="sees no GPU"):  # The tests hide any that there is.
        local_devices("gpu")


@pytest.mark.parametrize(
    ("begin_alike", "length", "tokens"), [(True, 1100, 4096), (True, 300, 2048), (False, 1100, 2048)]
)
def test_on_a_cpu_long_rows_that_begin_alike_get_a_larger_micro_batch(choose, begin_alike, length, tokens):
    sizing = choose("135M", cpu(), "lora", {"train.max_length": length}, begin_alike=begin_alike)
    assert sizing.layout.micro_batch_tokens == tokens
