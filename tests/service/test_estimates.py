import time
from dataclasses import replace

import pytest

from mixtune.runs.summary import Summary
from mixtune_service.estimates import estimate_waiting
from mixtune_service.run_events import catch_up
from mixtune_service.scheduler.cluster import Capacity
from tests.runs.test_estimate import AN_HOUR, SPEED
from tests.service.site import spec, step
from tests.support.programs import wait_until


def with_history(site):
    site.ray.room = Capacity([{"CPU": 8, "GPU": 2, "accelerator_type:L4": 1}])
    earlier = site.start()
    site.run(earlier).write_summary(Summary(status="succeeded", stop_reason="steps", speed=SPEED))
    site.end(earlier, "SUCCEEDED", 0)
    return earlier


def answer(site, kind):
    task = wait_until(lambda: site.store.tasks.lease(kind, time.time()), 60, "the task")
    result = {"work": [AN_HOUR.model_dump(mode="json")], "plan": {"steps": 0}, "sources": [], "problems": []}
    site.store.tasks.save(replace(task, status="succeeded", result=result))


def test_a_dry_run_queues_nothing_and_gives_time_and_money_from_a_job_that_is_gone(make_site):
    site = make_site(prices="9,L4=2", currency="EUR")
    with site.http() as http:
        http.delete(f"/v1/jobs/{with_history(site)}")
        begun = http.post("/v1/jobs?dry_run=true&wait=0", json=spec())
        assert (begun.status_code, begun.json()["status"], site.store.jobs.counts()) == (200, "queued", {})
        answer(site, "inspection")
        estimate = http.get(f"/v1/inspections/{begun.json()['id']}").json()["estimate"]
    assert estimate["seconds"][0] < 3600 < estimate["seconds"][1] <= 2 * estimate["seconds"][0]
    assert estimate["cost"] == [2 * hours for hours in estimate["gpu_hours"]]
    assert (estimate["hardware"], estimate["currency"], estimate["earlier_runs"]) == ("L4", "EUR", 1)


def test_queued_jobs_show_their_place_and_start_when_those_before_them_should_end(site, http):
    with_history(site)
    soon, late = site.start(), site.start()
    for job_id, left in ((soon, 100), (late, 1000)):
        site.write(job_id, step(1).model_copy(update={"eta_seconds": left}))
        catch_up(site.job(job_id), site.store)
    queued = [site.submit(), site.submit(compute={"workers": 2, "max_hours": 2}), site.submit()]

    def outlook():
        site.reconcile(0)
        jobs = [http.get(f"/v1/jobs/{job_id}").json() for job_id in queued]
        return [(job["queue_position"], job["expected_start"] and job["expected_start"] - site.now) for job in jobs]

    assert outlook() == [(1, 100), (2, None), (3, None)]
    estimate_waiting(site.store, site.ray, time.time() + 600)
    answer(site, "estimate")
    assert site.store.tasks.lease("estimate", time.time()) is None
    estimate_waiting(site.store, site.ray, time.time() + 600)
    assert outlook() == [(1, 100), (2, pytest.approx(3700)), (3, pytest.approx(10_900))]


def test_an_estimate_that_failed_is_tried_again_later_and_goes_with_its_job(site, http):
    job_id = site.submit()
    estimate_waiting(site.store, site.ray, time.time() + 600)
    failed = replace(site.store.tasks.lease("estimate", time.time()), status="failed")
    site.store.tasks.save(failed)
    for seconds, status in ((600, "failed"), (3600, "queued")):
        estimate_waiting(site.store, site.ray, time.time() + seconds)
        assert site.store.tasks.find(failed.id).status == status
    http.post(f"/v1/jobs/{job_id}/cancel")
    http.delete(f"/v1/jobs/{job_id}")
    assert site.store.tasks.find(failed.id) is None


def test_the_hours_that_a_job_has_used_count_against_its_limit_in_the_outlook(site):
    site.ray.room = Capacity([{"CPU": 8, "GPU": 1}])
    running, queued = site.start(compute={"max_hours": 1}), site.submit()
    site.write(running, step(1).model_copy(update={"eta_seconds": 100_000}))
    site.reconcile(600)
    site.reconcile(0)
    assert site.job(queued).expected_start - site.now == pytest.approx(3000, abs=25)
