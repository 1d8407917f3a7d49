import itertools
import re

import pytest
import torch

from mixtune.runs import base_model
from mixtune.runs.checkpoints import merge_records, write_manifest
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec, parse_spec
from mixtune_data.prepare import prepare
from mixtune_trainers.checkpoints.shards import Piece, Shard, write_shard
from mixtune_trainers.export.export import export_run
from tests.support.runs import write_rows
from tests.support.saved_models import built, eager, own, saved  # noqa: F401


class Run:
    """A run folder whose weights were moved at random instead of trained, and the model that has those weights."""

    def __init__(self, place, rows, model, tune, by, settings):
        model = base_model.pin(model if isinstance(model, ModelSpec) else ModelSpec(path=str(model)))
        sources = [{"name": "client", "path": str(rows)}]
        spec = parse_spec({"model": model.model_dump(), "sources": sources, "tune": tune, "train": {"max_length": 64}})
        spec = spec.changed(settings)
        self._by = by
        self.folder = RunFolder(Location(place))
        self.folder.write_spec(prepare(spec, self.folder, lambda news: None).spec)
        self.model = built(model, **tune)
        self.save(1)

    @torch.no_grad()
    def save(self, step):
        generator = torch.Generator().manual_seed(step)
        pieces = []
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                parameter.add_(self._by * torch.randn(parameter.shape, generator=generator))
                pieces.append(Piece(name, tuple(parameter.shape), 0, {"weight": parameter.flatten()}))
        record = write_shard(Shard(0, pieces, {}), self.folder.checkpoint(step))
        write_manifest(self.folder, merge_records(step, [record]))
        self.step = step

    def export(self, merge=False, **options):
        output = self.folder.merged if merge else self.folder.model
        export_run(self.folder, self.step, output, merge=merge, **options)
        return output.local


@pytest.fixture
def run_of(tmp_path):
    """`run_of(model, **tune)`. Weights move `by` so much, and `settings` are other keys of the spec."""
    rows, numbers = tmp_path / "rows.jsonl", itertools.count()
    write_rows(rows, [{"question": f"What is the colour of sky {n}?", "answer": f"It is {n}."} for n in range(6)])

    def make(model, by=0.03, settings=(), **tune):
        return Run(tmp_path / f"run-{next(numbers)}", rows, model, tune, by, dict(settings))

    return make


@pytest.fixture
def run_card(monkeypatch):
    """Runs the Python of a folder's model card, and returns its variables."""

    def run(folder):
        monkeypatch.chdir(folder)
        code = re.search(r"^```python\n(.*?)^```", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)[1]
        exec(code.replace("max_new_tokens=100", "max_new_tokens=4"), names := {})
        return names

    return run
