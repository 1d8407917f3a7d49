import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from sqlalchemy import event as sql_event

from mixtune.runs.events import StatusEvent
from mixtune.runs.storage import Location
from mixtune_service import actions
from mixtune_service.scheduler.cluster import Capacity, ClusterUnavailable, RayJob
from tests.service.site import CALLER, Site, step

RUNNING = StatusEvent(status="running", step=0)


def ask(site, action, job_id, *arguments):
    return action(site.job(job_id), *arguments, CALLER, site.store)


def started(site):
    return [submission.id for submission in site.ray.started]


def launched_spec(site, job_id):
    return json.loads((site.store.places.launch_folder(site.job(job_id)) / "spec.json").read_bytes())


def test_a_job_runs_to_its_end_even_if_no_report_ever_arrives(site):
    job_id = site.start(train={"steps": 10})
    assert launched_spec(site, job_id) == site.job(job_id).spec
    site.write(job_id, RUNNING, step(1), step(2))
    site.reconcile()
    assert (site.job(job_id).status, site.job(job_id).step) == ("running", 2)

    site.write(job_id, step(3))
    site.succeed(job_id)
    job = site.job(job_id)
    assert (job.status, job.progress, job.last_seq, job.trained_tokens) == ("succeeded", 1, 5, 200)
    assert job.token_hash is None
    assert not site.store.places.launch_folder(job).exists()
    assert started(site) == [f"{job_id}-1"]


def test_a_timeout_changes_nothing_and_a_forgotten_job_is_resubmitted_once(site):
    job_id = site.start()
    site.ray.output[f"{job_id}-1"] = "first attempt\n"
    site.write(job_id, RUNNING, step(1))
    site.reconcile()
    before = site.job(job_id)

    site.ray.is_away = True
    site.reconcile(seconds_later=3600)
    assert site.job(job_id) == before
    site.ray.is_away = False
    site.reconcile()
    assert site.job(job_id) == before.holding(1, site.now)

    site.save(job_id, 1)
    site.write(job_id, StatusEvent(status="failed", reason="The connection to Ray was lost."))
    site.ray.replace_head()
    for _ in range(3):
        site.reconcile()
    first, second = site.ray.started
    assert second.id == f"{job_id}-2"
    assert str(site.run(job_id)) in set(first.arguments) & set(second.arguments)
    assert (site.job(job_id).status, site.job(job_id).last_seq) == ("starting", 4)
    assert site.store.places.log(before, 1).read_bytes() == b"first attempt\n"


def test_a_submission_whose_answer_is_lost_says_so_and_still_runs_once(site, monkeypatch):
    def submit_and_time_out(submission, submit=site.ray.submit):
        submit(submission)
        raise ClusterUnavailable("Ray does not answer (timed out).")

    monkeypatch.setattr(site.ray, "submit", submit_and_time_out)
    job_id = site.start()
    assert "timed out" in site.job(job_id).reason
    site.reconcile()
    assert (site.job(job_id).submitted, started(site)) == (True, [f"{job_id}-1"])


def test_a_run_that_finished_before_its_cluster_vanished_is_not_run_again(site):
    job_id = site.start()
    site.write(job_id, StatusEvent(status="succeeded"))
    site.ray.replace_head()
    site.reconcile()
    assert (site.job(job_id).status, len(site.ray.started)) == ("succeeded", 1)


def test_a_killed_driver_is_replaced_until_it_stops_making_progress(site):
    job_id = site.start()
    for attempt in range(1, 7):
        site.save(job_id, attempt)
        site.end(job_id, "FAILED", -9)
    for _ in range(2):
        site.end(job_id, "FAILED", -9)
    assert site.job(job_id).status == "starting"
    site.end(job_id, "FAILED", 1, "Traceback:\n  line\nMemoryError: no room\n")
    assert site.job(job_id).status == "failed"
    assert site.job(job_id).reason.endswith("its driver crashed (MemoryError: no room).")


@pytest.mark.parametrize(
    ("events", "exit_code", "reason", "user_error"),
    [
        ([StatusEvent(status="failed", reason="Out of\nmemory.")], 1, "Out of memory.", False),
        ([StatusEvent(status="failed", reason="No rows.", user_error=True)], 2, "No rows.", True),
        ([], 2, "The model does not exist.", True),
    ],
)
def test_a_failure_with_a_cause_is_not_retried(site, events, exit_code, reason, user_error):
    job_id = site.start()
    site.write(job_id, *events)
    site.end(job_id, "FAILED", exit_code, "noise\nError: The model does not exist.\nmore noise\n")
    job = site.job(job_id)
    assert (job.status, job.reason, job.user_error, job.attempt) == ("failed", reason, user_error, 1)


def test_a_failed_job_resumes_with_new_compute_and_is_not_judged_by_its_old_failure(site):
    job_id = site.start()
    site.write(job_id, StatusEvent(status="failed", reason="Out of memory."))
    site.end(job_id, "FAILED", 1)
    ask(site, actions.resume, job_id, {"compute": {"workers": 2}})
    site.reconcile()
    assert launched_spec(site, job_id)["compute"] == {"workers": 2}
    site.end(job_id, "FAILED", -9)
    assert (site.job(job_id).status, site.job(job_id).attempt) == ("starting", 3)


@pytest.mark.parametrize(("action", "status"), [(actions.cancel, "cancelled"), (actions.pause, "paused")])
def test_the_next_job_gets_the_slot_only_once_the_stopped_one_is_gone(site, action, status):
    first, second = site.start(compute={"workers": 2}), site.submit()
    ask(site, action, first)
    site.reconcile()
    assert site.ray.stopped == {f"{first}-1"}
    assert site.job(second).reason == "Waiting for 1 x CPU: 0 of the cluster's 2 are free."
    site.end(first, "STOPPED")
    assert (site.job(first).status, site.job(second).status) == (status, "starting")


def test_a_resume_that_overtakes_its_pause_restarts_with_the_new_settings(site):
    job_id = site.start()
    ask(site, actions.pause, job_id)
    ask(site, actions.resume, job_id, {"checkpoints": {"keep": 9}})
    site.reconcile()
    assert site.ray.stopped == {f"{job_id}-1"}
    site.end(job_id, "STOPPED")
    assert launched_spec(site, job_id)["checkpoints"] == {"keep": 9}


def test_a_job_stopped_through_ray_is_paused_and_not_fought_over(site):
    job_id = site.start()
    site.end(job_id, "STOPPED")
    site.reconcile()
    assert (site.job(job_id).status, len(site.ray.started)) == ("paused", 1)


def test_a_cancel_between_the_decision_and_the_start_wins(site, monkeypatch):
    job_id = site.submit()

    def capacity_then_cancel(**_):
        ask(site, actions.cancel, job_id)
        return site.ray.room

    monkeypatch.setattr(site.ray, "capacity", capacity_then_cancel)
    site.reconcile()
    assert (site.job(job_id).status, site.ray.started) == ("cancelled", [])


def test_a_job_that_can_never_fit_fails_at_once_but_one_whose_nodes_are_away_waits(site):
    site.ray.room = Capacity([{"CPU": 8, "GPU": 2}])
    fitting, huge = site.start(compute={"workers": 2}), site.submit(compute={"workers": 3})
    site.reconcile()
    assert site.job(huge).status == "failed"
    assert "needs 3 x GPU, and the cluster has 2" in site.job(huge).reason

    site.ray.replace_head()
    site.ray.room = Capacity([{"CPU": 8}])
    site.reconcile()
    assert site.job(fitting).reason == "Waiting for nodes to return: it needs 2 x GPU, and the cluster has 0 now."


def test_a_job_waits_for_the_one_it_starts_from_without_blocking_others(site):
    parent = site.start()
    child, other = site.submit(model=f"job:{parent}"), site.submit()
    site.reconcile()
    assert parent in site.job(child).reason
    assert site.job(other).status == "starting"
    site.succeed(parent)
    assert launched_spec(site, child)["model"] == {"path": str(site.run(parent))}


def test_a_failure_passes_down_a_chain_with_its_reason(site):
    parent = site.start()
    child = site.submit(model=f"job:{parent}")
    grandchild = site.submit(model=f"job:{child}")
    site.end(parent, "FAILED", 2, "Error: The source client is empty.")
    site.reconcile()
    for job in map(site.job, (child, grandchild)):
        assert job.status == "failed"
        assert job.reason.endswith("failed: The source client is empty.")


def test_one_jobs_damaged_folder_does_not_hold_up_the_next(site, caplog):
    damaged, sound = site.start(), site.start()
    (site.run(damaged).events / "000000000001.jsonl").write_bytes(b"not an event")
    site.end(damaged, "SUCCEEDED", 0)
    site.succeed(sound)
    assert site.job(sound).status == "succeeded"
    assert f"job={damaged}" in caplog.text


class Killed(BaseException):
    pass


def test_the_service_may_die_at_any_instant(tmp_path):
    """Dies before the n-th commit or after the n-th submission, for every n, in a job's whole life."""
    for fatal in itertools.count():
        site, instants, deaths = Site(tmp_path / str(fatal)), itertools.count(), []
        job_id, submit = site.submit(), site.ray.submit

        def maybe_die(*_, instants=instants, fatal=fatal):
            if next(instants) == fatal:
                raise Killed

        def reconcile(site=site, deaths=deaths):
            try:
                site.reconcile()
            except Killed:
                deaths.append(True)
                site.store.database.close()
                site.restart()
                site.reconcile()

        sql_event.listen(site.store.database.engine, "commit", maybe_die)
        site.ray.submit = lambda submission, submit=submit, maybe_die=maybe_die: maybe_die(submit(submission))
        reconcile()
        site.write(job_id, RUNNING, step(1))
        reconcile()
        site.write(job_id, step(2), StatusEvent(status="succeeded"))
        site.end(job_id, "SUCCEEDED", 0, then_reconcile=False)
        reconcile()

        job = site.job(job_id)
        assert (job.status, started(site)) == ("succeeded", [f"{job_id}-1"])
        assert [seq for seq, _ in site.store.events.after(job.number, 0, 99).items] == [1, 2, 3, 4]
        site.store.database.close()
        if not deaths:
            break
    assert fatal >= 7


def test_replicas_on_one_postgresql_start_each_job_once_and_never_overfill(make_site, postgres):
    url = postgres.new_database()
    sites = [make_site(database_url=url) for _ in range(2)]
    ray, submitted, submit = sites[0].ray, [], sites[0].ray.submit
    ray.submit = lambda submission: (submitted.append(submission.id), submit(submission))
    sites[1].ray = ray
    sites[1].restart()
    ids, together = [sites[0].submit() for _ in range(8)], threading.Barrier(2)

    with ThreadPoolExecutor(2) as threads:
        for first in range(0, 8, 2):
            list(threads.map(lambda site: (together.wait(), site.reconcile(), site.reconcile()), sites))
            assert [job.id for job in sites[1].store.jobs.with_status("starting")] == ids[first : first + 2]
            for job_id in ids[first : first + 2]:
                sites[0].end(job_id, "SUCCEEDED", 0, then_reconcile=False)
    assert submitted == [f"{job_id}-1" for job_id in ids]


@pytest.mark.parametrize(("events", "when"), [((), "before its first event"), ((RUNNING, step(3)), "at step 3")])
def test_a_frozen_driver_is_ended_and_in_the_end_fails_the_job_by_name(site, events, when):
    job_id = site.start()
    for _ in range(4):
        attempt = site.job(job_id).submission_id
        site.write(job_id, *events)
        for renewal in range(4):  # A long silence is no stall while the driver renews its claim.
            site.run(job_id).claim_file.write_bytes(b"%d" % renewal)
            site.reconcile(seconds_later=600)
        assert attempt not in site.ray.stopped
        site.reconcile(seconds_later=901)
        site.reconcile()
        assert attempt in site.ray.stopped
        site.end(job_id, "STOPPED")
    assert site.job(job_id).status == "failed"
    assert f"no sign of life for 15 minutes, {when}" in site.job(job_id).reason


def test_whatever_holds_up_a_job_is_its_reason(site, monkeypatch):
    job_id = site.start()
    site.ray.jobs[f"{job_id}-1"] = RayJob("PENDING")
    site.reconcile()
    site.reconcile(seconds_later=20)
    assert "has not started its driver" in site.job(job_id).reason
    ask(site, actions.pause, job_id)
    site.ray.is_away = True
    site.reconcile()
    assert site.job(job_id).reason == "Waiting for the cluster. Ray does not answer (timed out)."
    site.ray.is_away = False
    monkeypatch.setattr(Location, "delete", Mock(side_effect=OSError("a read-only file system")))
    site.end(job_id, "STOPPED")
    assert "held up by a read-only file system" in site.job(job_id).reason
