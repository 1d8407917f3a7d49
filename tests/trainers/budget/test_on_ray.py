import json

import pytest

from mixtune.spec import load_spec
from tests.support.local_run import LocalRun
from tests.support.runs import Training, train, write_rows, write_spec
from tests.support.training import layout
from tests.trainers.budget.jobs import budget_spec, decisions


@pytest.mark.slow
def test_a_killed_run_has_the_batches_and_decisions_of_one_without_prefetch_or_stops(
    ray_cluster, knowing_model, tmp_path
):
    """What the model knows is only watched, so the budget is missed, and the same run shows how a miss is told."""
    spec = budget_spec(tmp_path, knowing_model)
    content = json.loads(spec.read_text())
    squares = write_rows(tmp_path / "squares.jsonl", [{"text": f"{n} squared is {n * n}."} for n in range(200)])
    content["sources"].append({"name": "squares", "path": squares, "weight": 0.02, "replay": True, "holdout": 40})
    write_spec(spec, **content)
    changes = {"mix.forgetting_budget": 1e-5, "sources.general.weight": 0, "train.steps": 60, "eval.every": 9}
    settings = [f"{key}={value}" for key, value in changes.items()] + ["compute.micro_batch_tokens=1024"]
    whole = LocalRun(load_spec(spec, settings), tmp_path / "whole").train(layout())

    with Training(ray_cluster, spec, tmp_path / "run", *settings) as killed:
        killed.wait_for("checkpoint")
    assert killed.summary is None
    run = train(ray_cluster, spec, tmp_path / "run", *settings)

    assert [event.step for event in run.events("status") if event.status == "running"][-1] > 0
    assert run.digests == [event.batch_digest for event in whole.events("step")]
    assert decisions(run.events("mix")) == decisions(whole.events("mix"))
    assert len({event.weights["squares"] for event in run.events("mix")}) > 3
    assert run.summary.selected_step == whole.checkpointer.selected("best").step

    assert not run.summary.forgetting_budget.held
    assert "was missed" in run.events("status")[-1].reason
    assert "was missed" in run.folder.report_file.read_bytes().decode()
    assert "could not be made" not in run.output
    assert str(run.folder.report_file) in run.output
