import itertools
from collections import Counter

import pytest

from mixtune.errors import UserError
from mixtune_data.batch import Counts
from mixtune_data.batches import open_batches
from mixtune_data.examples.encoder import Encoder
from mixtune_data.rows.windows import WINDOW_ROWS
from mixtune_data.store import load_held_out
from mixtune_data.streams import local_stream
from tests.data.jobs import Run, documents, questions, write_rows


@pytest.fixture
def client(tmp_path):
    return {"name": "client", "path": write_rows(tmp_path / "client.jsonl", questions(200)), "weight": 0.45}


@pytest.fixture
def general(tmp_path):
    for shard in range(6):
        write_rows(tmp_path / f"general/{shard}.jsonl", documents(30, seed=shard))
    return {"name": "general", "path": str(tmp_path / "general"), "weight": 0.55, "replay": True}


def only(source, **settings):
    return {key: value for key, value in source.items() if key != "weight"} | settings


@pytest.mark.parametrize("unit", ["loss_tokens", "tokens", "examples"])
def test_each_source_stays_within_one_example_of_its_share_at_every_step(tmp_path, tiny_model, client, general, unit):
    batches = Run(tmp_path, tiny_model, client, general, mix={"unit": unit}, train={"batch_tokens": 1500}).batches()
    sizes = {name: [] for name in ("client", "general")}

    for batch in batches:
        for example in batch.examples:
            sizes[example.source].append(Counts.of([example]).in_unit(unit))
        everything = sizes["client"] + sizes["general"]
        assert abs(sum(sizes["client"]) - 0.45 * sum(everything)) <= max(everything)
        assert batch.info.delivered["client"].in_unit(unit) == sum(sizes["client"])

    assert len(batches) > 5
    if unit == "loss_tokens":
        assert sum(sizes["general"]) / len(sizes["general"]) > 10 * sum(sizes["client"]) / len(sizes["client"])


def test_in_small_steps_replay_is_split_so_that_nearly_every_step_has_some(tmp_path, tiny_model, client, general):
    general["path"] = write_rows(tmp_path / "long.jsonl", documents(40, length=(400, 500)))
    batches = Run(tmp_path, tiny_model, client, general, train={"batch_tokens": 700}).batches()
    assert sum(len(batch.info.sources) == 2 for batch in batches) >= 0.8 * len(batches)


@pytest.mark.parametrize("stream", [False, True])
def test_with_one_source_each_training_row_is_seen_exactly_epochs_times(tmp_path, tiny_model, client, stream):
    run = Run(tmp_path, tiny_model, only(client, stream=stream), train={"epochs": 3, "batch_examples": 7})
    batches = run.batches()
    origins = [example.origin for batch in batches for example in batch.examples]
    held_out = {example.origin for example in load_held_out(run.folder)["client"]}

    assert len(held_out) == 20
    assert Counter(origins) == {
        f"client.jsonl:{line}": 3 for line in range(1, 201) if f"client.jsonl:{line}" not in held_out
    }
    assert origins[:180] != origins[180:360]
    assert len(batches) == run.plan.steps == 78
    assert [batch.info.limit for batch in batches] == [None] * 77 + ["epochs"]
    assert batches[-1].info.progress == 1
    assert all(a.info.progress == b.info.progress_before < b.info.progress for a, b in itertools.pairwise(batches))


@pytest.mark.parametrize("stream", [False, True])
def test_without_shuffle_rows_come_in_file_order(tmp_path, tiny_model, general, stream):
    source = only(general, replay=False, stream=stream, shuffle=False, holdout=0, overflow="truncate")
    origins = [example.origin for example in Run(tmp_path, tiny_model, source).examples()]
    assert origins == [f"{shard}.jsonl:{line}" for shard in range(6) for line in range(1, 31)]


def test_the_first_limit_ends_the_run_and_tokens_are_never_exceeded(tmp_path, tiny_model, client, general):
    run = Run(tmp_path, tiny_model, client, general, train={"tokens": 5000, "steps": 100, "batch_tokens": 600})
    batches = run.batches()
    assert 5000 - run.plan.longest < sum(batch.info.total.tokens for batch in batches) <= 5000
    assert max(batch.info.total.tokens for batch in batches) <= 600
    assert (batches[-1].info.limit, batches[-1].info.progress) == ("tokens", 1)
    assert run.batches(batches[-1].info.position) == []

    run.prepare_again({"train.steps": 3})
    assert [batch.info.limit for batch in run.batches()] == [None, None, "steps"]


def test_half_an_epoch_is_half_the_rows(tmp_path, tiny_model, client):
    assert len(Run(tmp_path, tiny_model, only(client), train={"epochs": 0.5}).examples()) == 90


def test_without_weights_sources_count_by_size_and_replay_gets_a_tenth(tmp_path, tiny_model, client, general):
    small = {"name": "small", "path": write_rows(tmp_path / "small.jsonl", questions(50, seed=5))}
    run = Run(tmp_path, tiny_model, only(client), small, only(general), mix={"unit": "examples"})
    batches = run.batches()
    assert batches[0].info.weights == pytest.approx({"client": 0.72, "small": 0.18, "general": 0.1})
    assert [batches[-1].info.passes[name] for name in ("client", "small")] == pytest.approx([1, 1], abs=0.03)


def test_the_default_step_gives_about_a_hundred_steps_and_the_forecast_is_close(tmp_path, tiny_model, client, general):
    run = Run(tmp_path, tiny_model, client, general, train={"epochs": 4})
    batches = run.batches()
    assert 100 <= len(batches) <= 160
    assert run.plan.steps == pytest.approx(len(batches), rel=0.15)


def test_a_schedule_changes_the_weights_at_its_fraction_of_the_run(tmp_path, tiny_model, client, general):
    schedule = [{"at": 0.5, "weights": {"client": 9, "general": 1}}]
    run = Run(
        tmp_path,
        tiny_model,
        client,
        general,
        mix={"unit": "examples", "schedule": schedule},
        train={"steps": 10, "batch_examples": 20},
    )
    batches = run.batches()
    assert [batch.info.sources["client"].examples for batch in batches] == [9] * 5 + [18] * 5
    assert batches[-1].info.requested == pytest.approx({"client": 0.675, "general": 0.325})
    assert run.plan.shares == pytest.approx(batches[-1].info.requested, abs=0.01)


def test_weights_can_come_from_outside_step_by_step(tmp_path, tiny_model, client, general):
    run = Run(tmp_path, tiny_model, client, general, mix={"unit": "examples"}, train={"steps": 4, "batch_examples": 4})
    batches = open_batches(
        run.plan, run.folder, None, local_stream, lambda step, _: {"client": step / 4, "general": 1 - step / 4}
    )
    assert [batch.info.sources["client"].examples for batch in batches] == [1, 2, 3, 4]


def test_a_source_with_weight_0_is_evaluated_and_never_trained(tmp_path, tiny_model, client):
    watched = {"name": "watched", "path": write_rows(tmp_path / "watched.jsonl", questions(6, seed=9)), "weight": 0}
    run = Run(tmp_path, tiny_model, client, watched)
    assert {example.source for example in run.examples()} == {"client"}
    assert len(load_held_out(run.folder)["watched"]) == 6


def test_a_schedule_that_could_never_end_an_epoch_is_refused(tmp_path, tiny_model, client, general):
    with pytest.raises(UserError, match="replay alone"):
        Run(tmp_path, tiny_model, client, general, mix={"schedule": [{"at": 0.5, "weights": {"general": 1}}]})


def test_resuming_at_any_step_gives_the_same_batches_and_progress(tmp_path, tiny_model, client, monkeypatch):
    monkeypatch.setattr("mixtune_data.rows.windows.WINDOW_ROWS", 7)
    for shard in range(6):
        rows = documents(3 + shard, seed=shard, length=(5, 70))
        write_rows(tmp_path / f"shards/{shard}.jsonl", rows + [{"other": 1}] * (shard == 2))
    general = {"name": "general", "path": str(tmp_path / "shards"), "weight": 0.55, "replay": True}
    schedule = [{"at": 0.4, "weights": {"client": 1}}, {"at": 0.6, "weights": {"client": 1, "general": 2}}]
    run = Run(
        tmp_path,
        tiny_model,
        client,
        general,
        mix={"schedule": schedule},
        train={"epochs": 2, "batch_tokens": 1000, "max_length": 96},
    )
    batches = run.batches()
    assert batches[-1].info.passes["general"] > 1.5
    assert batches[-1].info.skipped["general"] == {"unknown_columns": 1}

    for step, batch in enumerate(batches, 1):
        resumed = run.batches(batch.info.position, limit=3)
        assert [later.info for later in resumed] == [later.info for later in batches[step : step + 3]]


def test_a_finished_run_that_is_made_longer_goes_on_like_one_that_was_long(tmp_path, tiny_model, client, general):
    long = Run(tmp_path, tiny_model, client, general, train={"steps": 8})
    short = Run(tmp_path, tiny_model, client, general, train={"steps": 3})
    first = short.batches()
    short.prepare_again({"train.steps": 8})
    digests = [batch.info.digest for batch in first + short.batches(first[-1].info.position)]
    assert digests == [batch.info.digest for batch in long.batches()]


@pytest.mark.parametrize(("stream", "most"), [(False, 0), (True, WINDOW_ROWS)])
def test_resuming_at_row_2500_tokenises_at_most_the_window_that_it_is_in(
    tmp_path, tiny_model, monkeypatch, stream, most
):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": f"row {line}"} for line in range(1, 3001)])
    source = {"name": "rows", "path": path, "stream": stream, "shuffle": False, "holdout": 0}
    run = Run(tmp_path, tiny_model, source, train={"batch_examples": 100})
    position = run.batches(limit=25)[-1].info.position
    tokenised, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda self, rows, recipe: tokenised.extend(rows) or encode(self, rows, recipe)
    )

    run.prepare_again({})
    (batch,) = run.batches(position, limit=1)

    assert batch.examples[0].origin == "rows.jsonl:2501"
    assert len(tokenised) <= most


def test_broken_rows_at_the_end_of_a_stream_are_found_at_the_start_and_counted_as_it_runs(tmp_path, tiny_model):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": f"row {i}"} for i in range(1000)] + [{"txt": "x"}] * 400)
    source = {"name": "rows", "path": path, "stream": True}
    with pytest.raises(UserError, match=r"max_broken .* rows\.jsonl line 1001"):
        Run(tmp_path, tiny_model, source)

    run = Run(tmp_path, tiny_model, source | {"max_broken": 0.5}, train={"batch_examples": 500})
    run.prepare_again({"sources[0].max_broken": 0.1})
    with pytest.raises(UserError, match=r"max_broken .* rows\.jsonl line 1\d\d\d"):
        run.batches()
