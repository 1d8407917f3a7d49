"""What docs/service.md and docs/deployment.md of each release name. Add to these lists, and take nothing away."""

import shlex

import pytest
from typer.main import get_command

from mixtune import client as package
from mixtune.cli.app import app
from mixtune_service.settings import ServiceSettings

COMMANDS = """
serve --host 0.0.0.0 --port 8000 --home folder
submit job.yaml --follow --set train.steps=5 --no-upload --json
jobs JOB --status paused --json
files --json
watch JOB --json
logs JOB
pause JOB --json
resume JOB --set compute.workers=2 --json
cancel JOB --json
download JOB --merged --step 5 --output tuned
delete JOB FILE
keys create --team research --name CI --admin --json
keys list --json
keys revoke KEY
doctor --wait 600 --json
train job.yaml --output s3://bucket/runs/first --service http://mixtune:8000 --key-file s3://bucket/keys/research
"""
JOB_ROUTES = {
    "/v1/jobs/{job_id}": ["", "/events", "/model", "/report", "/logs", "/summary", "/checkpoints", "/metrics"],
    "/v1/fine_tuning/jobs/{job_id}": ["", "/events", "/checkpoints"],
}
SETTINGS = """
home database_url storage ray_url internal_url python embedded_cpus admin_key allowed_paths allow_code default_replay
max_upload_size max_queued_jobs stop_seconds
"""
METRICS = "jobs ray_up reconciled_timestamp_seconds http_request_seconds event_streams"


@pytest.mark.parametrize("line", COMMANDS.strip().splitlines())
def test_the_command_takes_its_options(line):
    command, words = get_command(app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    assert command.make_context(line, words).args == []


def test_the_settings_exist():
    assert set(SETTINGS.split()) <= ServiceSettings.model_fields.keys()


def test_the_routes_answer(site, http):
    file_id = http.post("/v1/files", files={"file": ("client.jsonl", b"rows")}).json()["id"]
    spec = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "sources": [{"name": "client", "path": file_id}]}
    job_id = http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "once"}).json()["id"]
    for root in JOB_ROUTES:
        for action in ("pause", "resume"):
            assert http.post(f"{root.format(job_id=job_id)}/{action}").is_success
    site.reconcile()
    site.succeed(job_id)
    site.run(job_id).report_file.write_bytes(b"<p>A report.</p>")

    paths = [root.format(job_id=job_id) + end for root, ends in JOB_ROUTES.items() for end in ends]
    paths += [
        "/",
        "/docs",
        "/healthz",
        "/readyz",
        "/v1/cluster",
        f"/v1/files/{file_id}",
        f"/v1/files/{file_id}/content",
    ]
    assert [path for path in paths if http.get(path).status_code != 200] == []
    for path in ("/v1/files", "/v1/jobs", "/v1/fine_tuning/jobs"):
        assert http.get(f"{path}?limit=1").json().keys() == {"object", "data", "has_more"}
    assert http.get("/v1/jobs/none").json()["error"].keys() == {"message", "type", "param", "code"}
    assert all(f"mixtune_{name}" in http.get("/metrics").text for name in METRICS.split())
    assert http.post("/v1/inspections", json=spec).is_success
    assert http.post("/v1/runs", json={"output": "s3://bucket/run", "began_at": 1, "spec": spec}).is_success
    for root in JOB_ROUTES:
        assert http.post(root.format(job_id=site.submit()) + "/cancel").json()["status"] == "cancelled"
    assert [http.delete(path).status_code for path in (f"/v1/jobs/{job_id}", f"/v1/files/{file_id}")] == [200, 200]


def test_the_clients_names_exist():
    names = """ApiError Checkpoint CheckpointEvent Client Cluster Curve DevicePool EvalEvent Event File Inspection Job
        JobStatus Metrics MixEvent NoticeEvent ServiceError StatusEvent StepEvent Summary"""
    methods = """upload files file file_content delete_file submit job jobs pause resume cancel delete_job events follow
        checkpoints logs summary report metrics download inspect inspection cluster close"""
    assert set(names.split()) <= set(package.__all__) & vars(package).keys()
    assert set(methods.split()) <= vars(package.Client).keys()
    assert {"message", "param", "status"} <= vars(package.ApiError("No.")).keys()
