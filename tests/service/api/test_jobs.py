import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2

from tests.service.site import spec

YAML = {"Content-Type": "application/yaml"}


def test_a_wrong_body_gets_a_refusal_that_names_the_field(http):
    def with_raw(text):
        return json.dumps(spec())[:-1] + f", {text}}}"

    alias_bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    cases = [
        ({"json": spec(train={"step": 5})}, 400, "train.step", "Did you mean steps?"),
        ({"json": spec(priority=2**70)}, 400, "priority", "less than"),
        ({"json": spec(name="a\0b")}, 400, "name", "NUL"),
        ({"json": spec(model="job:nothing")}, 400, "model.path", "no job 'nothing'"),
        ({"json": []}, 400, None, "mapping"),
        ({"content": b""}, 400, None, "mapping"),
        ({"content": b"\xff\xfe{"}, 400, None, "UTF-8"),
        ({"content": "model: a/b"}, 400, None, "application/yaml"),
        ({"content": with_raw('"name": "\\ud800"')}, 400, "name", "text"),
        ({"content": with_raw('"train": {"epochs": NaN}')}, 400, "train.epochs", "finite"),
        ({"content": with_raw('"seed": ' + "9" * 6000)}, 400, "seed", "digits"),
        ({"content": "seed: " + "9" * 6000, "headers": YAML}, 400, "seed", "digits"),
        ({"json": spec(train={"batch_tokens": 1e12})}, 400, "train.batch_tokens", "at most"),
        ({"json": spec(compute={"workers": 1e12})}, 400, "compute.workers", "at most"),
        ({"content": with_raw('"model": "other"')}, 400, None, "given twice"),
        ({"content": "[" * 40 + "]" * 40}, 400, None, "nested"),
        ({"content": "[" * 200_000}, 400, None, "nested"),
        ({"content": "[" * 200, "headers": YAML}, 400, None, "nested"),
        ({"content": alias_bomb, "headers": YAML}, 400, None, "every alias written out"),
        ({"content": "a: !!binary eA==", "headers": YAML}, 400, "a", "should be text"),
        ({"content": "name: 2026-01-01", "headers": YAML}, 400, "name", "in quotes"),
        ({"content": "{[{a: b}]: 1}", "headers": YAML}, 400, None, "YAML"),
        ({"content": "%YAML 1.9\n---\na: 1", "headers": YAML}, 400, None, "not valid YAML"),
        ({"json": [0] * 30_000}, 400, None, "25,000 values"),
        ({"content": bytes(2 << 20)}, 413, None, "1,024 KiB"),
        ({"content": iter([bytes(1 << 20)] * 2)}, 413, None, "1,024 KiB"),
    ]
    for request, status, param, message in cases:
        answer = http.post("/v1/jobs", **request)
        error = answer.json()["error"]
        assert (answer.status_code, error["param"], message in error["message"]) == (status, param, True), error
    assert http.get("/v1/jobs").json()["data"] == []
    assert http.get("/v1/jobs?limit=0").json()["error"]["param"] == "limit"
    assert http.get("/v1/jobs/a%00b").status_code == 400
    assert http.get("/v1/nothing").json()["error"]["code"] == "not_found"


def test_a_spec_may_be_yaml(http):
    text = "model: a/b\nsources: [{name: c, path: 'hf://datasets/a/b'}]\ntrain: {learning_rate: 1e-5}\n"
    assert http.post("/v1/jobs", content=text, headers=YAML).json()["spec"]["train"] == {"learning_rate": 1e-5}


def test_a_stored_job_outside_todays_ranges_is_still_listed_and_resumed(site, http):
    job_id = site.submit()
    site.store.jobs.change(
        job_id, lambda job: replace(job, status="paused", spec={**job.spec, "eval": {"every": 10**12}})
    )
    assert http.get("/v1/fine_tuning/jobs").json()["data"][0]["id"] == job_id
    assert http.post(f"/v1/jobs/{job_id}/resume", json={"compute": {"workers": 10**12}}).status_code == 400
    assert http.post(f"/v1/jobs/{job_id}/resume", json={"compute": {"workers": 2}}).is_success
    site.reconcile()
    assert site.job(job_id).status == "starting"


def test_the_same_idempotency_key_twenty_times_at_once_makes_one_job(make_site, database_url):
    site = make_site(database_url=database_url, max_queued_jobs=1)
    with site.listening() as url, httpx2.Client(base_url=url, timeout=60) as http, ThreadPoolExecutor(20) as threads:

        def send(key, **settings):
            return http.post("/v1/jobs", json=spec(**settings), headers={"Idempotency-Key": key})

        answers = list(threads.map(send, ["same"] * 20))
        (job,) = http.get("/v1/jobs").json()["data"]
        assert {(answer.status_code, answer.json()["id"]) for answer in answers} == {(201, job["id"])}
        assert send("same", seed=1).status_code == 409
        assert send("another").json()["error"]["code"] == "queue_full"


def test_a_job_goes_only_where_its_status_allows(site, http):
    job_id = site.submit(train={"steps": 10}, compute={"precision": "fp32"})

    def ask(action, **body):
        answer = http.post(f"/v1/jobs/{job_id}/{action}", json=body)
        return answer.json()["status"] if answer.is_success else (answer.status_code, answer.json()["error"]["param"])

    assert [ask("pause"), ask("pause")] == ["paused", "paused"]
    site.reconcile()
    assert site.ray.started == []
    assert ask("resume", tune={"rank": 4}) == (400, "tune")
    assert ask("resume", train={"learning_rate": 1}) == (400, "train.learning_rate")
    assert ask("resume", train={"steps": 5}) == (400, "train.steps")
    assert ask("resume", compute={"workers": 0}) == (400, "compute.workers")
    assert ask("resume", compute={"workers": 2}) == "queued"
    assert site.job(job_id).spec["compute"] == {"precision": "fp32", "workers": 2}

    site.reconcile()
    assert [ask("resume"), ask("resume", compute={"workers": 1})] == ["starting", (409, None)]
    site.succeed(job_id)
    assert [ask("pause"), ask("cancel"), ask("resume")] == [(409, None)] * 3
    assert ask("resume", train={"steps": 20}) == "queued"
    site.reconcile()
    assert http.post(f"/v1/jobs/{job_id}/cancel").json()["stopping"] == "cancel"
    site.end(job_id, "STOPPED")
    assert [ask("cancel"), ask("resume")] == ["cancelled", (409, None)]


def test_a_job_cannot_be_resumed_without_its_data(site, http):
    file_id = http.post("/v1/files", files={"file": ("rows.jsonl", b"x")}).json()["id"]
    job_id = site.start(sources=[{"name": "client", "path": file_id}])
    site.end(job_id, "FAILED", 2, "Error: No.")
    http.delete(f"/v1/files/{file_id}")
    assert f"needs {file_id}, which has been deleted" in http.post(f"/v1/jobs/{job_id}/resume").text


def test_operators_see_the_queue_the_cluster_and_the_jobs_id_in_the_log(site, http, caplog):
    caplog.set_level("INFO", "mixtune_service")
    job_id = site.start()
    http.get(f"/v1/jobs/{job_id}")
    assert f"job={job_id} attempt=1 status=starting" in caplog.text
    cpus = {"kind": "cpu", "accelerator": None, "total": 2, "used": 0, "free": 2, "limit": 2}
    assert http.get("/v1/cluster").json() == {
        "object": "cluster",
        "devices": [cpus],
        "queued_jobs": 0,
        "active_jobs": 1,
    }

    site.ray.is_away = True
    metrics = http.get("/metrics").text
    assert 'mixtune_jobs{status="starting"} 1.0' in metrics
    assert 'seconds_count{method="GET",route="/v1/jobs/{job_id}",status="200"} 1.0' in metrics
    assert "mixtune_ray_up 0.0" in metrics
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/v1/cluster")] == [200, 200, 503]
    site.service.stopping.set()
    assert http.get("/readyz").status_code == 503
