"""A real run whose folder and data are on `gs://`."""

import pytest

from mixtune.runs.storage import Location
from mixtune_data.batches import local_batches
from mixtune_data.store import load_plan
from tests.support.runs import Training, mixed_spec

pytestmark = pytest.mark.slow


def test_a_run_on_gcs_is_killed_and_resumes_exactly(ray_cluster, gcs_server, tiny_model, tmp_path):
    settings = {"steps": 100_000, "learning_rate": 1e-4, "schedule": "constant", "warmup": 0}
    spec = mixed_spec(tmp_path, tiny_model, train=settings, checkpoints={"every": 60})
    root = Location(f"gs://{gcs_server.bucket}/{tmp_path.name}")
    Location(tmp_path / "general.jsonl").copy_to(root / "general.jsonl")
    command = (ray_cluster, spec, root / "run", f"sources[1].path={root / 'general.jsonl'}")

    with Training(*command) as killed:
        saved = killed.wait_for("checkpoint")
        killed.wait_for("step", step=lambda step: step > saved.step)
        killed.process.kill()
    before = {event.step: event for event in killed.steps}
    with Training(*command) as run:
        resumed = run.wait_for("status", status="running")
        run.wait_for("step", step=lambda step: step > max(before))
        run.process.terminate()
        run.finish(143)

    assert resumed.step >= saved.step
    redone = [event for event in run.steps if resumed.step < event.step <= max(before)]
    assert redone
    assert [event.loss for event in redone] == [before[event.step].loss for event in redone]
    batches = local_batches(load_plan(run.folder), run.folder)
    assert run.digests == [batch.info.digest for _, batch in zip(run.digests, batches, strict=False)]
