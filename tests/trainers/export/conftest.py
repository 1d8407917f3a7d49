import itertools
import re
import shlex

import pytest
import torch
from huggingface_hub import constants
from typer.testing import CliRunner

from mixtune.cli.app import app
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
from tests.trainers.export.hub_server import WRITER, Hub


def mixtune(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False).stdout


def card_commands(folder):
    """The shell commands of a folder's model card."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    return [shlex.split(line) for block in blocks for line in block.replace("\\\n", "").splitlines()]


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


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The only Hub that this process and its children know, with a token that may write."""
    with Hub() as server:
        settings = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN_PATH": str(tmp_path / "no-token")}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": "1"}).items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
        yield server
