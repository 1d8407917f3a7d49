import json
import time
from datetime import UTC, datetime

import pytest

from mixtune.runs.events import StatusEvent
from mixtune_service.background import measure_disk
from mixtune_service.scheduler.cluster import Capacity
from tests.service.site import spec, step

HOUR = 3600


@pytest.fixture
def site(make_site, request):
    url = request.getfixturevalue("database_url") if "database_url" in request.fixturenames else None
    site = make_site(prices="2,H100=3", database_url=url)
    site.ray.room = Capacity([{"CPU": 16, "GPU": 8, "accelerator_type:H100": 1}])
    site.now = datetime(2026, 1, 10, tzinfo=UTC).timestamp()
    return site


def limit(site, team="default", **limits):
    site.store.usage.set_limits(team, limits)


def run_for(site, seconds):
    for _ in range(seconds // 60):
        site.reconcile(60)
        site.write(
            site.store.jobs.with_status("starting", "running")[0].id, step(1).model_copy(update={"time": site.now})
        )


def test_only_an_admin_sets_limits_and_a_teams_own_replace_those_for_all(site, http):
    red, admin = site.key("red"), site.key("ops", admin=True)
    assert http.patch("/v1/limits/red", json={"gpus": 99}, headers=red).status_code == 403
    http.patch("/v1/limits/*", json={"gpus": 2, "disk_bytes": "1.5TB", "priority": 0}, headers=admin)
    http.patch("/v1/limits/red", json={"gpus": 4, "gpu_hours": 10, "priority": 5}, headers=admin)
    http.patch("/v1/limits/red", json={"priority": None}, headers=admin)
    (own,) = http.get("/v1/limits", headers=red).json()["data"]
    assert [own[key] for key in ("gpus", "gpu_hours", "disk_bytes", "priority")] == [4, 10, 1_500_000_000_000, 0]
    for wrong in ({"gpus": -1}, {"gpus": True}, {"disk_bytes": "lots"}, {"gpu": 1}):
        assert http.patch("/v1/limits/red", json=wrong, headers=admin).json()["error"]["param"] in wrong


def test_what_could_never_start_is_refused_also_in_a_sweep_a_dry_run_and_a_resume(site, http):
    limit(site, gpus=2, priority=1)
    http.post(f"/v1/jobs/{(paused := site.submit(priority=1))}/pause")
    answers = [
        http.post("/v1/jobs", json=spec(compute={"workers": 3})),
        http.post("/v1/jobs?dry_run=true", json=spec(compute={"workers": 3})),
        http.post("/v1/jobs", json=spec(sweep={"compute.workers": [1, 3]})),
        http.post(f"/v1/jobs/{paused}/resume", json={"compute": {"workers": 3}}),
        http.post("/v1/jobs", json=spec(priority=2)),
    ]
    assert [(one.status_code, one.json()["error"]["param"]) for one in answers] == [
        *[(403, "compute.workers")] * 4,
        (403, "priority"),
    ]
    assert site.store.jobs.counts() == {"paused": 1}


def test_a_team_at_its_gpus_holds_up_only_itself_and_an_elastic_job_grows_only_that_far(site, http):
    limit(site, gpus=3)
    elastic, second = site.submit(compute={"workers": [1, 8]}), site.submit()
    theirs = http.post("/v1/jobs", json=spec(compute={"workers": 5}), headers=site.key("blue")).json()["id"]
    site.reconcile()
    assert [site.job(one).status for one in (elastic, second, theirs)] == ["starting", "queued", "starting"]
    assert site.job(second).reason == "Team default may hold 3 GPUs at once. It holds 3, and this job needs 1."
    launched = json.loads((site.store.places.launch_folder(site.job(elastic)) / "spec.json").read_bytes())
    assert launched["compute"]["workers"] == [1, 3]


def test_among_equal_priorities_the_team_that_has_used_least_goes_first(site, http):
    heavy = site.start(compute={"workers": 8})
    run_for(site, 120)
    blue = site.key("blue")
    again = site.submit(compute={"workers": 8})
    light = http.post("/v1/jobs", json=spec(compute={"workers": 8}), headers=blue).json()["id"]
    urgent = site.submit(priority=1, compute={"workers": 8})
    site.reconcile()
    assert [site.job(one).queue_position for one in (urgent, light, again)] == [1, 2, 3]
    limit(site, priority=-1)
    site.succeed(heavy)
    assert [site.job(one).status for one in (urgent, light, again)] == ["queued", "starting", "queued"]


def test_a_job_saves_and_pauses_before_the_hours_are_gone_and_goes_on_next_month(site, database_url):
    limit(site, gpu_hours=2)
    job_id = site.start(compute={"workers": 8})
    while not site.ray.stopped:
        run_for(site, 60)
    site.save(job_id, 1)
    site.end(job_id, "STOPPED")
    waiting = site.submit(compute={"workers": 8})
    site.reconcile()
    assert [site.job(one).status for one in (job_id, waiting)] == ["paused", "queued"]
    assert all("limit of 2 GPU hours" in site.job(one).reason for one in (job_id, waiting))
    assert 1.7 < site.job(job_id).gpu_seconds / HOUR <= 2.01

    site.reconcile(30 * 24 * HOUR)
    assert (site.job(job_id).status, site.job(job_id).attempt) == ("starting", 2)


def test_a_job_that_its_owner_pauses_too_stays_paused_and_a_lowered_limit_pauses_the_newest(site, http):
    older, newer = site.start(compute={"workers": 2}), site.start(compute={"workers": 2})
    limit(site, gpus=2)
    site.reconcile()
    assert [site.job(one).stop_requested for one in (older, newer)] == [False, True]
    http.post(f"/v1/jobs/{newer}/pause")
    site.end(newer, "STOPPED")
    limit(site, gpus=None)
    site.reconcile()
    assert site.job(newer).status == "paused"


def test_hours_follow_the_real_workers_are_split_by_month_and_outlive_the_job(site, http, database_url):
    site.now = datetime(2026, 1, 31, 23, 50, tzinfo=UTC).timestamp() - 1
    job_id = site.start(name="night", compute={"workers": [2, 8]})
    site.store.events.append(job_id, site.write(job_id, StatusEvent(status="running", workers=6)))
    site.reconcile(0)
    run_for(site, 30 * 60)
    site.restart()
    site.end(job_id, "FAILED", 2, "Error: A mistake.", then_reconcile=False)
    site.reconcile(10 * HOUR)  # The service was away, and the run was not.
    http.delete(f"/v1/jobs/{job_id}")
    january, february = (http.get(f"/v1/usage?month=2026-{month}").json() for month in ("01", "02"))
    figures = [one["teams"][0][key] for one in (january, february) for key in ("gpu_hours", "cost")]
    assert figures == pytest.approx([1, 3, 2, 6])
    assert [(job["name"], job["status"], job["gpu_hours"]) for job in february["jobs"]] == [("night", None, 2)]


def test_an_elastic_job_near_the_end_of_the_hours_is_not_paused_as_it_starts(site):
    limit(site, gpu_hours=1)
    earlier = site.start()
    run_for(site, 45 * 60)
    site.succeed(earlier)
    job_id = site.start(compute={"workers": [1, 8]})
    site.reconcile()
    assert (site.job(job_id).most_workers, site.job(job_id).stop_requested) == (3, False)


@pytest.mark.parametrize(("status", "workers", "hours"), [("starting", 8, 4), ("waiting", None, 0)])
def test_workers_are_charged_while_they_load_and_not_while_they_are_waited_for(site, status, workers, hours):
    job_id = site.start(compute={"workers": [2, 8]})
    for _ in range(30):
        site.store.events.append(job_id, site.write(job_id, StatusEvent(status=status, workers=workers)))
        site.reconcile(0)
        site.reconcile(60)
    assert site.store.usage.accounts(site.now)["default"].gpu_seconds / HOUR == pytest.approx(hours, abs=0.01)


def test_cpu_workers_are_free_where_there_are_gpus_and_count_where_there_are_none(site):
    limit(site, gpus=0, gpu_hours=0)
    assert site.job(site.start(compute={"device": "cpu"})).gpus == 0
    site.ray.room = Capacity([{"CPU": 16}])
    waiting = site.submit(compute={"device": "cpu"})
    site.reconcile()
    assert site.job(waiting).status == "queued"


def test_a_full_disk_refuses_uploads_and_jobs_and_pauses_a_run_until_there_is_room(site, http, database_url):
    site.now = time.time()
    limit(site, disk_bytes=10_000)
    file_id = http.post("/v1/files", files={"file": ("a.jsonl", b"x" * 6000)}).json()["id"]
    for size in (5000, 50_000):
        assert "of its 10.0 KB" in http.post("/v1/files", files={"file": ("b.jsonl", b"x" * size)}).text
    assert len((site.store.places.root / "files").files()) == 1

    job_id = site.start()
    (site.run(job_id).checkpoint(1) / "shard").write_bytes(b"x" * 5000)
    measure_disk(site.store)
    site.reconcile()
    site.end(job_id, "STOPPED")
    assert (site.job(job_id).status, http.post("/v1/jobs", json=spec()).status_code) == ("paused", 403)
    assert 11_000 <= http.get("/v1/usage").json()["teams"][0]["disk_bytes"] < 12_000

    http.delete(f"/v1/files/{file_id}")
    site.reconcile()
    assert site.job(job_id).status == "starting"
