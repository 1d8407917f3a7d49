import hashlib
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from mixtune.errors import RunError
from mixtune.runs.checkpoints import merge_records
from mixtune.runs.storage import Location
from mixtune_trainers.checkpoints import shards
from mixtune_trainers.checkpoints.shards import Piece, Shard, ShardReader, read_weight, write_shard

WEIGHTS = {"a.weight": torch.arange(12.0).view(3, 4), "b.weight": -torch.arange(12.0)}


def written(location, borders=(0, 5, 6, 12)):
    """A checkpoint whose ranks hold the elements between consecutive borders."""
    records = []
    for rank, (start, stop) in enumerate(pairwise(borders)):
        parts = {name: whole.flatten()[start:stop] for name, whole in WEIGHTS.items()}
        pieces = [Piece(n, WEIGHTS[n].shape, start, {"weight": part, "exp_avg": part / 2}) for n, part in parts.items()]
        records.append(write_shard(Shard(rank, pieces, {"updates": 3}), location))
    return merge_records(1, records)


def test_any_range_is_read_back_across_ranks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 1)
    monkeypatch.setattr(shards, "_TRANSFER_ELEMENTS", 2)
    manifest = written(Location(tmp_path))
    assert len(manifest.files) == 6
    reader = ShardReader(Location(tmp_path), manifest)
    for start in range(12):
        for stop in range(start + 1, 13):
            piece = Piece("b.weight", (12,), start, {"exp_avg": torch.empty(stop - start)})
            reader.fill(piece)
            assert torch.equal(piece.tensors["exp_avg"], WEIGHTS["b.weight"][start:stop] / 2)


def test_files_are_safetensors_with_the_recorded_size_and_checksum(tmp_path):
    record = written(Location(tmp_path)).files["rank-2-0.safetensors"]
    file = tmp_path / "rank-2-0.safetensors"
    assert load_file(file)["weight/a.weight"].tolist() == [6, 7, 8, 9, 10, 11]
    assert (record.size, record.sha256) == (file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest())


def test_a_bucket_works_as_a_folder_does(s3_bucket):
    location = Location(s3_bucket) / "step-1"
    assert torch.equal(read_weight(location, written(location), "a.weight"), WEIGHTS["a.weight"])


def test_a_range_that_no_rank_wrote_is_an_error(tmp_path):
    manifest = written(Location(tmp_path))
    del manifest.parameters["a.weight"].slices[1]
    with pytest.raises(RunError, match=r"lacks a\.weight from element 5 on"):
        read_weight(Location(tmp_path), manifest, "a.weight")


def test_a_file_that_is_cut_short_is_named(tmp_path):
    manifest = written(Location(tmp_path))
    file = tmp_path / "rank-0-0.safetensors"
    file.write_bytes(file.read_bytes()[:-24])
    with pytest.raises(RunError, match=r"rank-0-0\.safetensors is cut short"):
        read_weight(Location(tmp_path), manifest, "b.weight")
