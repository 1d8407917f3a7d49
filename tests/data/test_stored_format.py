"""Format version 1 of `data/` and of a position. If this fails, stored runs would resume with other batches."""

import json
import shutil
from pathlib import Path

from pydantic import TypeAdapter

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec
from mixtune_data.batches import local_batches
from mixtune_data.files.file import DataFile
from mixtune_data.files.fingerprint import relocated
from mixtune_data.files.listing import list_files, with_earlier
from mixtune_data.prepare import prepare
from mixtune_data.rows.reading import read_records
from mixtune_data.store import load_held_out, load_plan
from tests.data.jobs import jsonl, write_rows

STORED = Path(__file__).parent / "format_1"


def write_sources(folder):
    """More rows than a window takes, in more files than are open at once."""
    write_rows(folder / "client.jsonl", [{"question": f"{n}?", "answer": "a" * (n % 5 + 1)} for n in range(20)])
    (folder / "general").mkdir()
    for shard in range(6):
        (folder / f"general/{shard}.jsonl").write_text(jsonl({"text": f"{shard}-{n}"} for n in range(250 + 40 * shard)))
    return {"sources[0].path": str(folder / "client.jsonl"), "sources[1].path": str(folder / "general")}


def test_a_stored_plan_and_position_give_the_batches_that_they_gave(tmp_path):
    folder = RunFolder(Location(shutil.copytree(STORED, tmp_path / "run")))
    expected = json.loads((STORED / "expected.json").read_text())
    spec = load_plan(folder).spec.changed(write_sources(tmp_path))
    folder.write_spec(spec)

    plan = prepare(spec, folder, print)

    assert [batch.info.digest for batch in local_batches(plan, folder)] == expected["digests"]
    resumed = local_batches(plan, folder, expected["position"])
    assert [batch.info.digest for batch in resumed] == expected["digests"][expected["position"]["step"] :]
    assert {name: [e.origin for e in examples] for name, examples in load_held_out(folder).items()} == expected[
        "held_out"
    ]


def test_a_stored_run_keeps_its_files_and_reads_them_as_it_began_to(tmp_path):
    (tmp_path / "train.txt").write_text("One.<|endoftext|>Two.")
    (tmp_path / "manifest.json").write_text("{}")
    stored = TypeAdapter(list[DataFile]).validate_python(
        [{"url": "gone", "name": name, "size": size} for name, size in (("manifest.json", 2), ("train.txt", 21))]
    )
    source = SourceSpec(name="s", path=str(tmp_path))

    files = relocated(stored, with_earlier(list_files(source.path, source), stored))

    assert [record.content for file in files for record in read_records(file, source)] == [
        b"{}",
        {"text": "One.<|endoftext|>Two."},
    ]
