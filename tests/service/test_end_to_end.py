"""A real `mixtune serve` on real Ray. Each start of a run takes half a minute, so each test proves several things."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec, parse_spec
from tests.support.programs import wait_until
from tests.support.runs import mixed_spec, write_rows
from tests.support.service import ServiceProcess


@pytest.fixture
def held_out(tmp_path):
    rows = [{"question": f"What is {n} + 2?", "answer": f"It is {n + 2}."} for n in range(70, 75)]
    return write_rows(tmp_path / "held-out.jsonl", rows)


def loss_in_a_fresh_process(folder, rows_file):
    script = Path(__file__).with_name("held_out_loss.py")
    return float(subprocess.check_output([sys.executable, "-P", script, folder, rows_file]))


def run_folder(service, job_id):
    return RunFolder(Location(service.home / "storage" / "jobs" / job_id / "run"))


def wait_for(client, job_id, condition):
    def reached():
        time.sleep(0.3)
        job = client.job(job_id)
        assert condition(job) or job.status != "failed", client.logs(job_id)
        return condition(job) and job

    return wait_until(reached, 600, f"job {job_id}")


def test_a_job_goes_from_submit_to_a_model_with_the_reported_loss_though_the_service_is_killed(
    ray_cluster, tiny_model, held_out, tmp_path
):
    # More rows than one window holds, so that the general source is a Ray Data stream.
    spec = mixed_spec(tmp_path, tiny_model, general_rows=1500, compute={"workers": 2})
    with (tmp_path / "unrelated.bin").open("wb") as beside_the_service:
        beside_the_service.truncate(600 << 20)
    settings = ["--set", "sources.client.holdout=null", "--set", f"sources.client.eval_path={held_out}"]

    with ServiceProcess(tmp_path / "home", ray_cluster) as service, ExitStack() as stack:
        key = service.command("keys", "create", "--team", "red").stdout.strip()
        client = service.client(key)
        following = stack.enter_context(service.started("submit", spec, "--follow", *settings, MIXTUNE_API_KEY=key))
        job = client.job(following.stdout.readline().strip() or pytest.fail(following.stderr.read()))
        wait_for(client, job.id, lambda job: list(client.events(job.id)))

        reports = 'method="POST",route="/v1/jobs/{job_id}/events",status="200"'
        wait_until(lambda: reports in httpx2.get(f"{service.url}/metrics").text, what="a report from the driver")
        service.kill()
        folder = run_folder(service, job.id)
        wait_until(lambda: folder.summary_file.exists() or any(e.type == "step" for e in read_events(folder)), 600)
        service.start()
        _, shown = following.communicate(timeout=600)
        assert following.returncode == 0, shown + client.logs(job.id)
        print(shown)
        assert "Reconnecting" in shown
        assert shown.count("Held-out loss at step 0:") == 1

        events = list(client.events(job.id))
        assert events == list(read_events(folder))
        assert [event.step for event in events if event.type == "step"] == list(range(1, 13))
        assert {event.workers for event in events if event.type == "status" and event.status == "running"} == {2}
        assert 12 in [checkpoint.step for checkpoint in client.checkpoints(job.id)]
        assert "step 12/12" in client.logs(job.id)
        reported = client.summary(job.id).sources["client"]
        model = client.download(job.id, tmp_path / "model")

    assert reported.eval_loss_after < reported.eval_loss_before - 0.05
    assert loss_in_a_fresh_process(model, held_out) == pytest.approx(reported.eval_loss_after, abs=1e-4)
    ray_jobs = httpx2.get(
        f"{ray_cluster.dashboard_url}/api/jobs/", headers={"Authorization": f"Bearer {ray_cluster.token}"}
    )
    (record,) = (entry for entry in ray_jobs.json() if job.id in (entry["submission_id"] or ""))
    assert list(record["runtime_env"]) == ["env_vars"]  # no working folder, so nothing was uploaded
    assert key not in ray_jobs.text


def descendants(service, containing=""):
    found = []
    for process in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if containing in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.filterwarnings("ignore:deprecated")
def test_on_the_embedded_ray_one_job_outlives_everything_and_then_makes_way_for_openais_sdk(
    postgres, tiny_model, held_out, tmp_path
):
    key = "the-operators-own-key-of-some-length"
    database = postgres.new_database()
    endless = mixed_spec(tmp_path, tiny_model, train={"steps": 10**6}, checkpoints={"every": 5})
    settings = {"database_url": database, "admin_key": key, "embedded_cpus": 1, "allowed_paths": tiny_model}
    with ServiceProcess(tmp_path / "home", **settings) as service, service.client(key) as client:
        first = client.submit(endless).id

        (driver,) = wait_until(lambda: descendants(service, f"{sys.executable} -P -m mixtune train"), 600)
        assert not re.search(f"{key}|{database}", json.dumps(driver.environ()))
        assert httpx2.get(re.search(r"dashboard (http\S+)", service.log())[1] + "/api/jobs/").status_code == 401
        driver.kill()
        wait_for(client, first, lambda job: job.attempts == 2 and job.step > 5 and client.checkpoints(first))
        assert client.cluster().devices[0].used == 1

        (head,) = (process for process in descendants(service) if process.name() == "gcs_server")
        head.kill()
        wait_for(client, first, lambda job: job.attempts == 3 and job.status == "running")

        family = descendants(service)
        assert service.stop() == 0
        assert not [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
        stopped_at = run_folder(service, first).read_summary().steps
        service.start()
        wait_for(client, first, lambda job: job.attempts == 4 and job.step > stopped_at)
        starts = [e.step for e in client.events(first) if e.type == "status" and e.status == "running"]
        assert starts[0] == 0
        assert 5 <= starts[1] <= starts[2] == stopped_at

        sdk = openai.OpenAI(base_url=f"{service.url}/v1", api_key=key)
        files = [sdk.files.create(file=path, purpose="fine-tune").id for path in (tmp_path / "client.jsonl", held_out)]
        second = sdk.fine_tuning.jobs.create(
            model=str(tiny_model),
            training_file=files[0],
            validation_file=files[1],
            hyperparameters={"n_epochs": 2, "batch_size": 10, "learning_rate_multiplier": 10},
        ).id
        wait_for(client, second, lambda job: "0 of the cluster's 1 are free" in job.reason)
        of_first = descendants(service, "mixtune train") + descendants(service, "ray::RayTrainWorker")
        assert len(of_first) >= 2
        client.cancel(first)
        wait_for(client, second, lambda job: job.status == "succeeded")
        assert client.job(first).status == "cancelled"
        assert not [process for process in of_first if process.is_running()]
        assert client.logs(first).count("Running entrypoint") >= 3

        assert sdk.fine_tuning.jobs.retrieve(second).trained_tokens > 0
        steps = [event.data["step"] for event in sdk.fine_tuning.jobs.list_events(second) if "train_loss" in event.data]
        assert steps == list(range(8, 0, -1))
        newest = sdk.fine_tuning.jobs.checkpoints.list(second).data[0]
        merged = client.download(second, tmp_path / "merged", merged=True)
    assert not (merged / "adapter_config.json").exists()
    assert loss_in_a_fresh_process(merged, held_out) == pytest.approx(newest.metrics.full_valid_loss, abs=1e-4)


class Redirecting(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302)
        self.send_header("Location", "/closed/rows.jsonl")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Redirecting) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_in_a_bucket_a_job_starts_from_another_and_nothing_leaves_the_allowed_places(
    ray_cluster, s3_bucket, tiny_model, held_out, web, tmp_path
):
    allowed, open_url = tmp_path / "allowed", f"http://127.0.0.1:{web.server_port}/open"
    allowed.mkdir()
    (allowed / "rows.jsonl").symlink_to(held_out)
    evaluated = {"sources[0].holdout": None, "sources[0].eval_path": str(held_out), "train.steps": 3}
    spec = load_spec(mixed_spec(tmp_path, tiny_model)).changed(evaluated)

    def reading(path):
        return parse_spec({"model": str(tiny_model), "sources": [{"name": "client", "path": str(path)}]})

    settings = {"storage": s3_bucket, "allowed_paths": f"{allowed},{tiny_model},{open_url}"}
    with ServiceProcess(tmp_path / "home", ray_cluster, **settings) as service, service.client() as client:
        parent = client.submit(spec).id
        child = client.submit(spec.changed({"model": f"job:{parent}"})).id
        linked = client.submit(reading(allowed), upload=False).id

        (problem,) = client.inspect(reading(f"{open_url}/rows.jsonl"), upload=False).result["problems"]
        assert "may not read" in problem["message"]
        assert set(web.asked) == {"/open/rows.jsonl"}
        assert client.inspect(spec).result["sources"][0]["rows_read"] >= 40
        refused = wait_for(client, linked, lambda job: job.status == "failed")
        assert ("may not read" in refused.reason, refused.user_error) == (True, True)

        wait_for(client, child, lambda job: job.status == "succeeded")
        before, after = client.summary(child).sources["client"], client.summary(parent).sources["client"]
        assert before.eval_loss_before == pytest.approx(after.eval_loss_after, abs=1e-4)
        assert after.eval_loss_after < after.eval_loss_before - 0.01
        assert (client.download(child, tmp_path / "model") / "tokenizer_config.json").exists()
