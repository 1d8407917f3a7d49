"""Six real runs of a tiny model, each by the real driver, from what the reconciler has handed to the stand-in Ray."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest

from mixtune.spec import load_spec, parse_spec
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_service.run_events import catch_up
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.sweeps.stopping import EarlyStopper
from tests.support.local_run import LocalRun
from tests.support.runs import mixed_spec

RATES = [1e-4, 1e-3, 1e-2, 1e-6, 3e-3, 1e-5]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_six_runs_end_with_the_right_winner_though_the_service_dies_as_it_starts_each(make_site, tiny_model, tmp_path):
    site = make_site(allowed_paths=[tiny_model, tmp_path / "data"])
    site.ray.room, submit = Capacity([{"CPU": 1}]), site.ray.submit
    (tmp_path / "data").mkdir()
    settings = ["self_replay=false", "sources.client.metrics=[]", "sources.client.holdout=10", "train.steps=10"]
    spec = load_spec(mixed_spec(tmp_path / "data", tiny_model), [*settings, f"sweep.train.learning_rate={RATES}"])
    sweep_id, calls = site.job(site.submit(**spec.given())).sweep, []

    def submit_and_die(submission):
        calls.append(submission.id)
        submit(submission)
        raise Killed

    site.ray.submit = submit_and_die
    for _ in RATES:
        with pytest.raises(Killed):
            site.reconcile()
        site.restart()
        submission = site.ray.started[-1]
        job_id, given = submission.id.rpartition("-")[0], json.loads(Path(submission.arguments[3]).read_text())
        shared = {name: value for name, value in submission.environment.items() if name == SHARED_DATA_VARIABLE}
        assert bool(shared) == (len(calls) > 1)
        with mock.patch.dict(os.environ, shared):
            run = LocalRun(parse_spec(given), site.run(job_id).location).train(stop_at=4)
        catch_up(site.job(job_id), site.store)
        EarlyStopper(site.store).judge_all()
        if not (stopped := site.job(job_id).stop_requested):
            run.train()
        site.end(job_id, "STOPPED" if stopped else "SUCCEEDED", then_reconcile=False)
    site.reconcile()

    sweep = site.http().get(f"/v1/sweeps/{sweep_id}").json()
    ranking = [(run["values"]["train.learning_rate"], run["stopped_early"]) for run in sweep["runs"]]
    assert ranking == [(1e-2, False), (3e-3, False), (1e-3, False), (1e-4, False), (1e-5, True), (1e-6, True)]
    assert (sweep["at_rest"], sweep["leader"]) == (True, sweep["runs"][0]["job_id"])
    assert calls == [f"{job.id}-1" for job in site.store.jobs.of_sweep(sweep_id)]
