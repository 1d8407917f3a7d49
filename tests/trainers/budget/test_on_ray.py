"""A real run under a forgetting budget, whose folder and replay are on `gs://`."""

from mixtune.runs.storage import Location
from mixtune.spec import load_spec
from mixtune_trainers.sizing.devices import local_devices
from tests.support.local_run import LocalRun
from tests.support.programs import titled, wait_until
from tests.support.runs import Training, train
from tests.support.training import layout
from tests.trainers.budget.jobs import budget_spec, decisions


def test_killed_on_gcs_a_run_has_the_batches_and_decisions_of_one_without_prefetch_or_stops(
    ray_cluster, gcs_server, knowing_model, tmp_path
):
    spec, root = budget_spec(tmp_path, knowing_model), Location(f"gs://{gcs_server.bucket}/{tmp_path.name}")
    settings = ["train.steps=48", "eval.every=12", "compute.micro_batch_tokens=1024"]
    same_kernels = layout(compile=local_devices("cpu").native_kernels)
    whole = LocalRun(load_spec(spec, settings), tmp_path / "whole").train(same_kernels)
    Location(tmp_path / "general.jsonl").copy_to(root / "general.jsonl")
    command = (ray_cluster, spec, root / "run", *settings, f"sources[1].path={root / 'general.jsonl'}")

    with gcs_server.holding("step-24"), Training(*command) as killed:  # Or it could end before the kill.
        killed.wait_for("checkpoint")
        workers = titled("RayTrainWorker", ray_cluster.pid)
        wait_until(lambda: not titled("SynchronizationActor", ray_cluster.pid), what="the unused actor to end")
    assert (killed.summary, len(workers)) == (None, 1)
    wait_until(lambda: not workers[0].is_running(), what="the worker to end with its driver")
    run = train(*command)

    assert [event.step for event in run.events("status") if event.status == "running"][1] == 12
    assert run.digests == whole.digests
    assert [event.loss for event in run.steps] == [event.loss for event in whole.steps]
    assert decisions(run.events("mix")) == decisions(whole.events("mix"))
    assert len({event.weights["general"] for event in run.events("mix")}) > 3
    assert run.summary.selected_step == whole.checkpointer.selected("best").step
    assert "could not be made" not in run.output
    assert str(run.folder.report_file) in run.output
