"""A checkpoint continues a run under any layout."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixtune.errors import UserError
from mixtune.runs.checkpoints import merge_records
from mixtune.runs.storage import Location
from mixtune_trainers.checkpoints.shards import write_shard
from mixtune_trainers.engine.engine import Engine
from tests.support.models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.training import Checkpoint, dealt, evaluate, examples, job, layout, save, train, train_step

BATCHES = [examples((9, 4), (21, 12), (14, 13), (6, 2), (11, 5), seed=step) for step in range(6)]


@pytest.mark.parametrize("tune", [{"method": "lora", "rank": 1}, {"method": "full"}], ids=["lora", "full"])
def test_a_run_goes_on_under_other_worker_counts_and_zero_stages(model_folder, tmp_path, tune):
    spec = job(model_folder(), tune=tune, eps=1e-5)
    whole = train(spec, layout(), BATCHES, tmp_path / "whole")

    checkpoint, losses = None, []
    layouts = [layout(2, 3), layout(1, 0), layout(3, 3), layout(2, 2), layout(3, 1, offload="optimizer"), layout(3, 0)]
    for step, (where, batch) in enumerate(zip(layouts, BATCHES, strict=True), 1):
        part = train(spec, where, [batch], tmp_path / str(step), start=checkpoint, first_step=step)
        checkpoint, losses = part.checkpoint, losses + part.losses(where)

    assert losses == pytest.approx(whole.losses(layout()), rel=1e-6)
    assert checkpoint.manifest.engine["updates"] == 6
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(checkpoint.tensors(kind), whole.checkpoint.tensors(kind), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "where"),
    [
        pytest.param("lora", layout(), id="lora-zero0"),
        pytest.param("lora", layout(2, 3), id="lora-zero3"),
        pytest.param("full", layout(2, 2, precision="bf16"), id="full-zero2-bf16"),
        pytest.param("full", layout(3, 3), id="full-zero3"),
    ],
)
def test_in_the_same_layout_a_resumed_run_is_bit_identical_with_dropout(model_folder, tmp_path, where, method):
    folder = model_folder("gpt2", resid_pdrop=0.1, embd_pdrop=0.1)
    spec = job(folder, tune={"method": method} | ({"dropout": 0.1} if method == "lora" else {}))

    def uninterrupted():
        engine = Engine(spec, where)
        for step, batch in enumerate(BATCHES[:4], 1):
            train_step(engine, step, batch)
            if step == 2:
                middle = save(engine, tmp_path / "middle")
                evaluate(engine, dealt(batch, engine.data_ranks)[engine.data_rank])
        return middle, save(engine, tmp_path / "whole")

    middle, whole = on_ranks(where.workers, uninterrupted)[0]
    resumed = train(spec, where, BATCHES[2:4], tmp_path / "resumed", start=middle, first_step=3).checkpoint
    assert resumed.manifest == whole.manifest  # With the files' checksums.


def test_dropout_differs_between_steps_and_micro_batches_and_is_off_in_evaluation(model_folder):
    spec = job(model_folder("gpt2", resid_pdrop=0.1, embd_pdrop=0.1))
    twice = [BATCHES[0][:1]] * 2

    def losses():
        engine = Engine(spec, layout())
        return evaluate(engine, twice), [
            train_step(engine, step, [*twice[0], *twice[1]], 0, each=1).example_losses for step in (1, 2, 1)
        ]

    ((evaluated, (first, second, first_again)),) = on_ranks(1, losses)
    assert evaluated[0] == evaluated[1]
    assert len({evaluated[0], *first, *second}) == 5
    assert first_again == first


@pytest.mark.parametrize("copy", [True, False])
def test_a_checkpoint_that_is_written_late_is_not_changed_by_the_next_step(model_folder, tmp_path, copy):
    spec = job(model_folder(), tune={"method": "full"})

    def snapshot_then_train():
        engine = Engine(spec, layout(checkpoint_copy=copy))
        with ThreadPoolExecutor(1) as thread:
            thread.submit(time.sleep, 0.5)
            record = thread.submit(write_shard, engine.snapshot(), Location(tmp_path))
            train_step(engine, 1, BATCHES[0])
        return Checkpoint(Location(tmp_path), merge_records(0, [record.result()])).tensors()

    torch.testing.assert_close(on_ranks(1, snapshot_then_train)[0], tiny_model().state_dict(), atol=0, rtol=0)


def test_a_checkpoint_holds_each_trainable_element_once_and_nothing_frozen(model_folder, tmp_path):
    spec = job(model_folder("qwen3_moe"), tune={"method": "full", "freeze": ["experts", "router"]})
    manifest = train(spec, layout(3, 0), BATCHES[:1], tmp_path).checkpoint.manifest
    dense = {name: p.numel() for name, p in tiny_model("qwen3_moe").named_parameters() if ".mlp." not in name}
    stored = {name: sum(s.stop - s.start for s in record.slices) for name, record in manifest.parameters.items()}
    assert stored == dense
    assert len(manifest.files) == 3


def test_a_checkpoint_of_other_tune_settings_is_refused(model_folder, tmp_path):
    start = train(job(model_folder(), tune={"rank": 2}), layout(), [], tmp_path).checkpoint
    with pytest.raises(UserError, match=r"lora_A.default.weight is \(2, 64\) there and \(4, 64\) here"):
        train(job(model_folder(), tune={"rank": 4}), layout(), [], tmp_path / "next", start=start)


def test_partitioned_weights_move_a_share_of_the_way_to_a_checkpoint(model_folder, tmp_path):
    spec, base = job(model_folder(), tune={"method": "full"}), dict(tiny_model().named_parameters())
    tuned = train(spec, layout(), BATCHES[:1], tmp_path / "tuned").checkpoint

    def on_each_rank():
        engine = Engine(spec, layout(2, 3))
        for share in (0.5, -0.5):
            engine.restore(tuned.location, tuned.manifest, share)
        return save(engine, tmp_path / "quarter")

    expected = {name: base[name] + (weight - base[name]) / 4 for name, weight in tuned.tensors().items()}
    torch.testing.assert_close(on_ranks(2, on_each_rank)[0].tensors(), expected)
