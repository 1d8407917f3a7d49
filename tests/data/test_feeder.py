import json
import time

import pytest
import ray
import zstandard

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.examples.encoder import Recipe
from mixtune_data.feeder import Feeder
from mixtune_data.ray_stream import MAX_TASKS, encode_in_tasks
from mixtune_data.rows.windows import RawRow, Window, WindowStart
from mixtune_data.streams import ray_stream
from tests.data.jobs import Run, documents, jsonl, questions, tiny_encoder, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "pile").mkdir()
    for shard in range(3):
        rows = jsonl(documents(1600, seed=shard, length=(3, 12)))
        (folder / f"pile/{shard}.jsonl.zst").write_bytes(zstandard.compress(rows.encode()))
    return (
        {"name": "client", "path": write_rows(folder / "client.jsonl", questions(1500)), "weight": 0.2},
        {"name": "pile", "path": str(folder / "pile"), "weight": 0.8, "replay": True},
    )


def test_ray_data_and_any_number_of_ranks_give_the_batches_of_one_process(ray_driver, tmp_path, tiny_model, sources):
    settings = {"train": {"batch_tokens": 30_000, "epochs": 2}}
    expected = Run(tmp_path, tiny_model, *sources, **settings).batches()
    assert expected[-1].info.passes["pile"] > 1.2
    run = Run(tmp_path, tiny_model, *sources, stream=ray_stream, **settings)

    feeder = Feeder.start(run.plan, run.folder, json.loads(json.dumps(expected[1].info.position)), 2, 4096)
    # Two workers share rank 1, as under sequence parallelism.
    steps = list(zip(feeder.batches(0), feeder.batches(1), feeder.batches(1), strict=True))
    feeder.stop()

    assert [step[0].info for step in steps] == [batch.info for batch in expected[2:]]
    for (first, second, twin), batch in zip(steps, expected[2:], strict=True):
        assert len(first.micro_batches) == len(second.micro_batches) == len(twin.micro_batches)
        dealt = [e.input_ids.tolist() for part in (first, second) for micro in part.micro_batches for e in micro]
        assert sorted(dealt) == sorted(example.input_ids.tolist() for example in batch.examples)


def test_many_ranks_ask_for_several_steps_at_once_and_get_the_same_batches(ray_driver, tmp_path, tiny_model, sources):
    run = Run(tmp_path, tiny_model, sources[0], train={"batch_examples": 100, "steps": 7})
    feeder = Feeder.start(run.plan, run.folder, None, 64, 4096)
    steps = list(zip(*map(feeder.batches, range(64)), strict=True))
    feeder.stop()

    assert (feeder.steps_a_call, len(steps)) == (3, 7)
    for parts, batch in zip(steps, run.batches(), strict=True):
        assert all(part.info == batch.info for part in parts)
        dealt = [one.digest for part in parts for examples in part.micro_batches for one in examples]
        assert sorted(dealt) == sorted(one.digest for one in batch.examples)


def test_damage_to_a_stream_after_its_survey_reaches_the_worker_as_the_users_error(ray_driver, tmp_path, tiny_model):
    packed = zstandard.compress(jsonl(documents(20_000, length=(1, 3))).encode())
    (file := tmp_path / "cut.jsonl.zst").write_bytes(packed)
    source = {"name": "big", "path": str(file), "stream": True, "shuffle": False}
    run = Run(tmp_path, tiny_model, source, train={"batch_examples": 1000})
    file.write_bytes(packed[: len(packed) * 3 // 4].ljust(len(packed), b"\xff"))
    feeder = Feeder.start(run.plan, run.folder, None, 1, 4096)

    with pytest.raises(UserError, match=r"Source 'big': cut\.jsonl\.zst is damaged") as raised:
        list(feeder.batches(0))
    feeder.stop()

    assert raised.value.param == "sources[0].path"


def test_the_windows_before_a_fault_in_reading_all_arrive(ray_driver):
    def cut_short():
        for number in range(6):
            yield Window(WindowStart(window=number), [RawRow(0, 1, {"text": "row"})], is_last=False)
        raise UserError("cut short")

    windows = cut_short()
    blocks = encode_in_tasks(next(windows), windows, tiny_encoder(), Recipe(SourceSpec(name="cut", path="rows"), 8, 8))
    assert [next(blocks).start.window for _ in range(6)] == list(range(6))
    with pytest.raises(UserError, match="cut short"):
        next(blocks)


def test_a_stream_that_nobody_takes_from_stops_reading(ray_driver):
    source, read = SourceSpec(name="endless", path="rows"), []

    def endless():
        while True:
            read.append(len(read))
            yield Window(WindowStart(window=read[-1]), [RawRow(0, 1, {"text": "row"})], is_last=False)

    windows = endless()
    blocks = encode_in_tasks(next(windows), windows, tiny_encoder(), Recipe(source, 8, 8))
    assert [next(blocks).start.window for _ in range(2)] == [0, 1]
    time.sleep(2)
    blocks.close()
    assert len(read) <= 1 + (1 + 2 + 4) * (MAX_TASKS + 1)


def test_a_wait_for_data_has_a_deadline_and_a_message(ray_driver):
    @ray.remote(num_cpus=0, resources={"a node that never comes": 1})
    class Unplaced:
        def parts(self, *request): ...

    feeder = Feeder(Unplaced.remote())
    with pytest.raises(TimeoutError, match=r"No batch came for 0\.2 seconds"):
        next(feeder.batches(0, deadline=0.2))
    feeder.stop()
