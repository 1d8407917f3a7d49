import json

import pytest

from mixtune.runs.events import StatusEvent
from mixtune.runs.summary import Metric
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_service.run_events import catch_up
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.sweeps.stopping import EarlyStopper
from tests.service.site import SOURCES, spec
from tests.service.sweeps.playing import evaluate, finish, started

BUDGET = {
    "sources": [*SOURCES, {"name": "general", "path": "hf://datasets/tests/web", "replay": True}],
    "mix": {"forgetting_budget": 0.02},
}


@pytest.fixture
def site(make_site):
    site = make_site(max_queued_jobs=6)
    site.ray.room = Capacity([{"CPU": 8}])
    return site


def sweep_of(site, http, job_id):
    return http.get(f"/v1/sweeps/{site.job(job_id).sweep}").json()


def test_a_sweep_is_made_whole_or_not_at_all_and_only_once(site, http):
    grid = spec(name="faq", sweep={"train.learning_rate": [1e-4, 3e-4], "tune": {"rank": [4, 8]}})
    first, again = (http.post("/v1/jobs", json=grid, headers={"Idempotency-Key": "k"}).json() for _ in range(2))
    assert (first["id"], first["name"]) == (again["id"], "faq: learning_rate=0.0001, rank=4")
    assert http.post("/v1/jobs", json=grid).status_code == 429
    unreadable = spec(sweep={"sources.client.path": ["hf://datasets/a/b", "/not/allowed.jsonl"]})
    assert http.post("/v1/jobs", json=unreadable).status_code == 400
    assert http.post("/v1/jobs", json=spec(sweep={"model.trust_remote_code": [False, True]})).status_code == 400
    made = [
        (job.spec["train"]["learning_rate"], job.spec["tune"]["rank"]) for job in site.store.jobs.with_status("queued")
    ]
    assert made == [(1e-4, 4), (1e-4, 8), (3e-4, 4), (3e-4, 8)]
    cancelled = http.post(f"/v1/sweeps/{first['sweep']}/cancel").json()
    assert (cancelled["at_rest"], cancelled["verdict"]) == (True, "No run has succeeded.")


def test_one_run_prepares_each_kind_of_data_and_another_takes_over_if_it_fails(site):
    first = site.start(sweep={"train.max_length": [64, 128], "seed": [1, 2, 3]})
    a1, a2, a3, b1, _, _ = (job.id for job in site.store.jobs.of_sweep(site.job(first).sweep))
    assert [job.id for job in site.store.jobs.with_status("starting")] == [a1, b1]
    site.end(a1, "FAILED", 2, "Error: A mistake.")
    assert a2 in site.job(a3).reason
    site.write(a2, StatusEvent(status="starting", workers=1))
    catch_up(site.job(a2), site.store)
    site.reconcile()
    origins = {one.id[:-2]: one.environment.get(SHARED_DATA_VARIABLE) for one in site.ray.started}
    assert origins == {a1: None, b1: None, a2: None, a3: str(site.run(a2))}


def test_only_a_run_that_is_far_behind_is_stopped_and_its_owner_can_overrule_that(site, http):
    best, close, slow, idle = ids = started(site, 4)
    stopper = EarlyStopper(site.store)
    for job_id, change in zip(ids, (-0.2, -0.19, -0.01, 0), strict=True):
        evaluate(site, job_id, 2, change)
    stopper.judge_all()
    assert not any(site.job(job_id).stop_requested for job_id in ids)

    for job_id, change in zip(ids, (-0.4, -0.39, -0.33, -0.02), strict=True):
        evaluate(site, job_id, 4, change)
    stopper.judge_all()
    assert [site.job(job_id).stop_requested for job_id in (best, close, slow, idle)] == [False, False, False, True]
    site.end(idle, "STOPPED")
    last = sweep_of(site, http, best)["runs"][-1]
    assert (last["job_id"], last["status"], last["stopped_early"]) == (idle, "paused", True)
    assert f"-2.0%, and that of job {best} by -40.0%" in last["reason"]

    http.post(f"/v1/jobs/{idle}/resume")
    site.reconcile()
    evaluate(site, idle, 5, -0.02)
    stopper.judge_all()
    assert (site.job(idle).status, site.job(idle).stop_requested) == ("running", False)


@pytest.mark.parametrize(
    ("settings", "forgot", "noise"),
    [(BUDGET, 0.1, 0), ({"sweep": {"stop_early": False}}, 0, 0), ({}, 0, 200)],
    ids=["the leaders are over the budget", "it is turned off", "the rows disagree"],
)
def test_a_run_that_is_behind_goes_on_when(site, settings, forgot, noise):
    *leaders, behind = started(site, 3, **json.loads(json.dumps(settings)))
    for job_id in leaders:
        evaluate(site, job_id, 4, -0.4, forgot)
    evaluate(site, behind, 4, -0.1, noise=noise)
    EarlyStopper(site.store).judge_all()
    assert not site.job(behind).stop_requested


def test_runs_rank_by_what_they_learned_within_the_budget_and_a_close_second_is_called_noise(site, http):
    weak, second, forgetful, best = started(site, 4, **BUDGET)
    finish(site, weak, -0.1)
    assert sweep_of(site, http, weak)["verdict"] == "Best so far by held-out loss: learning_rate=1e-05."
    finish(site, forgetful, -0.6, forgot=0.05)
    finish(site, best, -0.3)
    assert "beyond the noise" in sweep_of(site, http, weak)["verdict"]
    finish(site, second, -0.295, noise=1)

    sweep = sweep_of(site, http, weak)
    assert [(run["job_id"], run["tied"]) for run in sweep["runs"]] == [
        (best, False),
        (second, True),
        (weak, False),
        (forgetful, False),
    ]
    assert (sweep["leader"], sweep["at_rest"], sweep["runs"][0]["score"]) == (best, True, pytest.approx(-0.3))
    assert "within the noise of the held-out rows over: learning_rate=2e-05." in sweep["verdict"]


def test_a_metric_ranks_before_the_loss_and_its_noise_is_that_of_the_answers(site, http):
    ids = started(site, 3)
    for job_id, right, change in zip(ids, (10, 31, 30), (-0.5, -0.1, -0.4), strict=True):
        rows = [
            {"source": "client", "prompt": str(n), "reference": "a", "scores": {"accuracy": [0, float(n < right)]}}
            for n in range(40)
        ]
        site.run(job_id).predictions_file.write_bytes("\n".join(map(json.dumps, rows)).encode())
        finish(site, job_id, change, metrics={"accuracy": Metric(before=0, after=right / 40, rows=40)})
    sweep = sweep_of(site, http, ids[0])
    assert sweep["measure"] == "accuracy"
    assert [(run["score"], run["tied"]) for run in sweep["runs"]] == [(0.775, False), (0.75, True), (0.25, False)]
