import pytest

from mixtune.spec import parse_spec
from tests.data.jobs import source
from tests.support.local_run import LocalRun

SYSTEM = "Sort it."
ROWS = [{"Ask": f"{word} {n}", "Bin": word} for n in range(12) for word in ("mill", "river", "stone")]


@pytest.fixture(scope="package")
def run(tmp_path_factory, tiny_model):
    """A finished run with checkpoints at steps 2 and 4."""
    folder = tmp_path_factory.mktemp("compared")
    rows = source(folder, ROWS, columns={"prompt": "Ask", "answer": "Bin"}, system=SYSTEM, holdout=0)
    train = {"steps": 4, "learning_rate": 0.05, "batch_examples": 8}
    spec = parse_spec({"model": str(tiny_model), "sources": [rows], "train": train, "checkpoints": {"every": 2}})
    return LocalRun(spec, folder / "run").train(deliver=True)
