import httpx2
import numpy as np

from mixtune.runs.events import EvalEvent, SourceEval, StatusEvent
from mixtune_service.api import events as routes
from mixtune_service.curves import thinned
from tests.service.site import step


def report(site, http, job_id, events):
    body = {"events": [event.model_dump(mode="json") for event in events]}
    return http.post(f"/v1/jobs/{job_id}/events", json=body, headers=site.token(job_id)).json()


def test_repeats_are_ignored_and_what_was_missed_is_filled_in_from_the_run_folder(site, http):
    job_id = site.start()
    events = site.write(job_id, *map(step, range(1, 8)))
    receipts = [report(site, http, job_id, part) for part in (events[:2], events[:3], events[6:])]
    assert [receipt["last_seq"] for receipt in receipts] == [2, 3, 7]

    first, rest = (http.get(f"/v1/jobs/{job_id}/events?{query}").json() for query in ("limit=4", "after=4&limit=3"))
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert first["data"] + rest["data"] == [event.model_dump(mode="json") for event in events]


def test_a_stream_goes_on_from_the_last_id_and_ends_with_the_job(site, http):
    job_id = site.start()
    site.write(job_id, *(step(number, of=1200) for number in range(1, 1200)))
    site.succeed(job_id)
    with http.sse(f"/v1/jobs/{job_id}/events?after=3", headers={"Last-Event-ID": "5"}) as stream:
        assert [(message.id, message.json()["seq"]) for message in stream] == [(str(n), n) for n in range(6, 1201)]


def test_an_open_stream_is_live_until_its_key_is_revoked(site, monkeypatch):
    monkeypatch.setattr(routes, "KEY_CHECK_SECONDS", 0.3)
    job_id, key = site.start(), site.key("default")
    with (
        site.listening() as url,
        httpx2.Client(base_url=url, timeout=30) as http,
        http.sse(f"/v1/jobs/{job_id}/events", headers=key) as stream,
    ):
        messages = (message for message in stream if message.data)
        report(site, http, job_id, site.write(job_id, step(1)))
        assert next(messages).json()["step"] == 1
        site.store.keys.revoke(site.store.keys.all()[0].id)
        assert list(messages) == []


def test_curves_count_a_redone_step_once(site, http):
    job_id = site.start()
    evaluation = EvalEvent(step=0, sources={"client": SourceEval(loss=3, loss_tokens=9)})
    restart = StatusEvent(status="running", step=1)
    site.write(job_id, evaluation, step(1, loss=2), step(2, loss=9), step(3, loss=9), restart, step(2, loss=1))
    site.reconcile()
    metrics = http.get(f"/v1/jobs/{job_id}/metrics").json()
    assert metrics["curves"]["loss"] == {"steps": [1, 2], "values": [2, 1]}
    assert metrics["sources"]["client"]["eval_loss"] == {"steps": [0], "values": [3]}
    assert metrics["sources"]["client"]["share"]["values"] == [1, 1]


def test_thinning_keeps_the_ends_and_the_spikes():
    steps = np.arange(1.0, 10_001)
    curve = thinned(steps, np.select([steps == 777, steps == 4321], [50.0, -3.0], 1.0), 20)
    assert len(curve.steps) <= 20
    assert curve.steps == sorted(curve.steps)
    assert {1, 777, 4321, 10_000} <= set(curve.steps)
