"""A real `mixtune serve` on real Ray. Each start of a run takes half a minute, so each test proves several things."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from mixtune.runs.event_log import read_events
from mixtune.spec import parse_spec
from tests.support.programs import wait_until
from tests.support.runs import mixed_spec, write_rows
from tests.support.service import ServiceProcess

KEY = "the-operators-own-key-of-some-length"


@pytest.fixture
def held_out(tmp_path):
    rows = [{"question": f"What is {n} + 2?", "answer": f"It is {n + 2}."} for n in range(70, 75)]
    return write_rows(tmp_path / "held-out.jsonl", rows)


def loss_in_a_fresh_process(folder, rows_file):
    script = Path(__file__).with_name("held_out_loss.py")
    return float(subprocess.check_output([sys.executable, "-P", script, folder, rows_file]))


def wait_for(client, job_id, condition):
    def reached():
        time.sleep(0.5)
        job = client.job(job_id)
        assert condition(job) or job.status != "failed", client.logs(job_id)
        return condition(job) and job

    return wait_until(reached, 600, f"job {job_id}")


def test_a_job_goes_from_submit_to_a_model_with_the_reported_loss_though_the_service_is_killed(
    ray_cluster, tiny_model, held_out, tmp_path
):
    # More rows than one window holds, so that the general source is a Ray Data stream.
    spec = mixed_spec(tmp_path, tiny_model, general_rows=1500)
    with (tmp_path / "unrelated.bin").open("wb") as beside_the_service:
        beside_the_service.truncate(600 << 20)
    settings = ["--set", "sources.client.holdout=null", "--set", f"sources.client.eval_path={held_out}"]

    with ServiceProcess(tmp_path / "home", ray_cluster, admin_key=KEY) as service, ExitStack() as stack:
        client = service.client(KEY)
        client.set_secret("HF_TOKEN", "hf_of_the_team")
        following = stack.enter_context(service.started("submit", spec, "--follow", *settings, MIXTUNE_API_KEY=KEY))
        job = client.job(following.stdout.readline().strip() or pytest.fail(following.stderr.read()))
        wait_for(client, job.id, lambda job: list(client.events(job.id)))

        reports = 'method="POST",route="/v1/jobs/{job_id}/events",status="200"'
        wait_until(lambda: reports in httpx2.get(f"{service.url}/metrics").text, what="a report", pause=0.5)
        service.kill()
        folder = service.run_folder(job.id)
        wait_until(
            lambda: folder.summary_file.exists() or any(e.type == "step" for e in read_events(folder)), 600, pause=0.3
        )
        service.start()
        _, shown = following.communicate(timeout=600)
        assert following.returncode == 0, shown + client.logs(job.id)
        print(shown)
        assert "Reconnecting" in shown
        assert shown.count("Held-out loss at step 0:") == 1

        events = list(client.events(job.id))
        assert events == list(read_events(folder))
        assert [event.step for event in events if event.type == "step"] == list(range(1, 13))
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
    stored = [file.read_bytes() for file in service.home.rglob("*") if file.is_file()]
    assert not re.search(f"{KEY}|hf_of_the_team", str([ray_jobs.text, service.log(), stored]))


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
def test_on_the_embedded_ray_a_job_of_openais_sdk_outlives_everything_and_then_makes_way(
    postgres, tiny_model, held_out, tmp_path
):
    from tests.service.held_out_loss import held_out_loss

    database, allowed = postgres.new_database(), tmp_path / "allowed"
    allowed.mkdir()
    mixed_spec(tmp_path, tiny_model)
    settings = {"database_url": database, "admin_key": KEY, "embedded_cpus": 1}
    with (
        ServiceProcess(tmp_path / "home", allowed_paths=f"{allowed},{tiny_model}", **settings) as service,
        service.client(KEY) as client,
    ):
        sdk = openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY)
        files = [sdk.files.create(file=path, purpose="fine-tune").id for path in (tmp_path / "client.jsonl", held_out)]
        first = sdk.fine_tuning.jobs.create(
            model=str(tiny_model),
            training_file=files[0],
            validation_file=files[1],
            hyperparameters={"n_epochs": 100_000, "batch_size": 10, "learning_rate_multiplier": 10},
            extra_body={"settings": {"eval.every": 4, "checkpoints.every": 4, "compute.precision": "fp32"}},
        ).id
        wait_for(client, first, lambda job: job.step > 4)
        assert client.cluster().devices[0].used == 1
        assert httpx2.get(re.search(r"Jobs API (http\S+)", service.log())[1] + "/api/jobs/").status_code == 401
        family = descendants(service)
        assert service.stop() == 0
        assert not [p for p in psutil.wait_procs(family, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]
        stopped_at = service.run_folder(first).read_summary().steps
        service.start()

        def driver_of(attempt):
            return wait_until(lambda: descendants(service, f"{first}/attempt-{attempt}/spec.json"), 600, pause=0.3)[0]

        driver = driver_of(2)
        assert not re.search(f"{KEY}|{database}", json.dumps(driver.environ()))
        driver.kill()
        driver_of(3)
        (head,) = (process for process in descendants(service) if process.name() == "gcs_server")
        head.kill()
        wait_for(client, first, lambda job: job.attempts == 4 and job.step > stopped_at)
        assert [e.step for e in client.events(first) if e.type == "status" and e.status == "running"] == [0, stopped_at]

        # It is allowed when the job is accepted, and leads elsewhere by the time that the run reads it.
        sources = [{"name": "client", "path": files[0]}]
        second = client.submit(parse_spec({"model": str(allowed / "model"), "sources": sources}), upload=False).id
        (allowed / "model").symlink_to(tmp_path)
        wait_for(client, second, lambda job: "0 of the cluster's 1 are free" in job.reason)
        of_first = descendants(service, "mixtune train") + descendants(service, "ray::RayTrainWorker")
        assert len(of_first) >= 2
        client.cancel(first)
        refused = wait_for(client, second, lambda job: job.status == "failed")
        assert ("may not read" in refused.reason, refused.user_error) == (True, True)
        assert client.job(first).status == "cancelled"
        assert not [process for process in of_first if process.is_running()]
        assert client.logs(first).count("Running entrypoint") >= 3

        assert sdk.fine_tuning.jobs.retrieve(first).trained_tokens > 0
        events = sdk.fine_tuning.jobs.list_events(first, limit=1000)
        steps = [event.data["step"] for event in events if "train_loss" in event.data]
        assert steps == list(range(client.job(first).step, 0, -1))
        assert next(e.epochs for e in client.events(first) if e.type == "step" and e.step == 4) == pytest.approx(1)
        measured = next(one for one in sdk.fine_tuning.jobs.checkpoints.list(first) if one.metrics.full_valid_loss)
        merged = client.download(first, tmp_path / "merged", merged=True, step=measured.step_number)
    assert not (merged / "adapter_config.json").exists()
    assert held_out_loss(merged, held_out) == pytest.approx(measured.metrics.full_valid_loss, abs=1e-4)


def test_an_evaluation_runs_on_the_cluster_and_gives_what_the_command_gives_here(
    ray_cluster, tiny_model, held_out, tmp_path
):
    from mixtune.spec import parse_evaluation
    from mixtune_trainers.compare.evaluate import evaluate_here

    here = evaluate_here(parse_evaluation({"models": [str(tiny_model)], "data": str(held_out), "shots": 1}), print)[1]
    with ServiceProcess(tmp_path / "home", ray_cluster) as service:
        options = ["--data", held_out, "--shots", 1, "--predictions", tmp_path / "answers.jsonl"]
        done = service.command("eval", tiny_model, *options, "--submit")
        assert done.returncode == 0, done.stderr
    assert "On all 4 rows" in done.stdout
    there = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert [[*row["answers"].values()] for row in there] == [[*row.answers.values()] for row in here]
