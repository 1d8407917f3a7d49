"""Runs that someone else started, with the real reporter against the real routes."""

import signal
import time
from contextlib import contextmanager

import pytest

from mixtune.client import Client
from mixtune.client.outside import OutsideReporter, connect
from mixtune.errors import UserError
from mixtune.runs.event_log import EventLog, read_events
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import parse_spec
from mixtune_service.outside_runs import SILENCE_SECONDS, give_up_silent
from tests.service.site import numbered, spec, step
from tests.support.programs import free_port, wait_until


@pytest.fixture
def key_file(site, tmp_path):
    (tmp_path / "key").write_text(site.store.keys.create("research")[1] + "\r\n", encoding="utf-8-sig")
    return tmp_path / "key"


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Location(tmp_path / "run"))


@pytest.fixture
def client(site, key_file):
    with site.listening() as url, Client(url, key_file.read_text("utf-8-sig")) as client:
        client.address = url
        yield client


@contextmanager
def driver(url, key_file, folder, said=None):
    say = ([] if said is None else said).append
    with OutsideReporter(connect(url, str(key_file), say), parse_spec(spec()), folder, say) as reporter:
        log = EventLog(folder, reporter.send)

        def tell(*events):
            for event in events:
                log.append(event)
            log.flush()

        yield tell


def report(*events, first=1, **fields):
    events = [event.model_dump(mode="json") for event in numbered(events, first)]
    return {"output": "s3://bucket/run", "began_at": 1.5, "spec": spec(), "events": events, **fields}


def test_a_run_is_one_job_over_its_submissions_and_the_service_starts_nothing(site, client, key_file, folder):
    with driver(client.address, key_file, folder) as tell:
        tell(step(1))
        (job,) = wait_until(lambda: list(client.jobs("running")))
        site.reconcile()
        assert client.job(job.id).status == "running"
        tell(StatusEvent(status="stopped"))
    assert (client.job(job.id).status, job.team, job.output) == ("paused", "research", str(folder))
    with pytest.raises(UserError, match="started outside the service"):
        client.resume(job.id)

    with driver(client.address, key_file, folder) as tell:
        folder.write_summary(Summary(status="succeeded", stop_reason="steps", steps=2))
        tell(step(2), StatusEvent(status="succeeded"))
    assert [(job.id, job.status, job.step) for job in client.jobs()] == [(job.id, "succeeded", 2)]
    assert client.summary(job.id).steps == 2
    assert site.ray.started == []
    for use in (
        lambda: client.download(job.id, key_file.parent / "model"),
        lambda: client.submit(parse_spec(spec(model=f"job:{job.id}"))),
    ):
        with pytest.raises(UserError, match=str(folder)):
            use()
    client.delete_job(job.id)
    assert folder.read_summary()


def test_a_service_that_was_away_gets_every_event(site, key_file, folder):
    port, said = free_port(), []
    with driver(f"http://127.0.0.1:{port}", key_file, folder, said) as tell:
        tell(*(step(number, of=300) for number in range(1, 251)))
        wait_until(lambda: len(said) == 2, what="the warnings")
        with site.listening(port) as url, Client(url, key_file.read_text("utf-8-sig")) as client:
            tell(StatusEvent(status="failed", reason="No rows.", user_error=True))
            (job,) = wait_until(lambda: list(client.jobs("failed")))
            assert (job.reason, job.user_error) == ("No rows.", True)
            assert list(client.events(job.id)) == list(read_events(folder))


@pytest.mark.parametrize(("action", "status"), [("pause", "paused"), ("cancel", "cancelled")])
def test_pause_and_cancel_reach_the_run(client, key_file, folder, action, status):
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        with driver(client.address, key_file, folder) as tell:
            tell(step(1))
            (job,) = wait_until(lambda: list(client.jobs("running")))
            getattr(client, action)(job.id)
            tell(step(2))
            wait_until(lambda: received, what="the signal")
            tell(StatusEvent(status="stopped"))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (client.job(job.id).status, received) == (status, [signal.SIGTERM])


def test_a_wrong_or_missing_key_stops_the_command_at_once(client, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXTUNE_API_KEY", "wrong")
    with pytest.raises(UserError, match=r"wrong or has been revoked.*--key-file"):
        connect(client.address, None, print)
    with pytest.raises(UserError, match="Cannot read --key-file"):
        connect(client.address, str(tmp_path / "missing"), print)


def test_a_silent_run_shows_as_failed_until_it_reports_again(site, http):
    job_id, later = http.post("/v1/runs", json=report(step(1))).json()["job_id"], time.time() + SILENCE_SECONDS + 1
    give_up_silent(site.store, listening_since=later - 5, now=later)
    assert site.job(job_id).status == "running"
    give_up_silent(site.store, listening_since=0, now=later)
    assert site.job(job_id).status == "failed"
    http.post("/v1/runs", json=report())
    assert site.job(job_id).is_active


def test_teams_and_reused_folders_get_jobs_of_their_own(site, http):
    ours, theirs = site.key("ours"), site.key("theirs")
    sent = [(report(), ours), (report(), theirs), (report(began_at=2.5), ours), (report(), ours)]
    ids = [http.post("/v1/runs", json=body, headers=key).json()["job_id"] for body, key in sent]
    assert (len(set(ids)), ids[3]) == (3, ids[0])
    assert http.post("/v1/runs", json=report()).status_code == 401


@pytest.mark.parametrize("fields", [{"spec": {}}, {"output": "a\0b"}, {"output": ""}, {"events": [{"type": "x"}]}])
def test_a_bad_report_is_refused(http, fields):
    assert http.post("/v1/runs", json={**report(), **fields}).status_code in (400, 422)
    assert http.get("/v1/jobs").json()["data"] == []
