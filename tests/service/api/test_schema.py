"""The OpenAPI document is complete, and true."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from mixtune.runs.events import EvalEvent, MixEvent, NoticeEvent, SourceEval
from tests.service.site import step


def test_every_route_is_described_and_every_json_body_has_an_example_that_works(http):
    document = http.get("/openapi.json").json()
    file_id = http.post("/v1/files", files={"file": ("rows.jsonl", b"x")}).json()["id"]
    for path, item in document["paths"].items():
        for method, operation in item.items():
            assert operation["description"], (method, path)
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                assert body["schema"]["$ref"].rpartition("/")[2] in document["components"]["schemas"]
                example = json.dumps(body["example"]).replace("file-0b7d2f6a9c1e4853", file_id)
                needs_model = path == "/v1/chat/completions"  # With a real one in tests/service/chat.
                assert not needs_model or http.post(path, content=example).json()["error"]["code"] == "model_not_found"
                assert "{" in path or needs_model or http.post(path, content=example).is_success, path


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(make_site, postgres, tmp_path):
    """On PostgreSQL, which is stricter about what it stores. Nothing runs: no task runner, and Ray is a stand-in."""
    site = make_site(database_url=postgres.new_database(), max_queued_jobs=10_000, secrets_key="k" * 32)
    with ExitStack() as stack:
        http = stack.enter_context(site.http())
        file_id = http.post("/v1/files", files={"file": ("rows.jsonl", b"x")}).json()["id"]
        job_id = site.start(sources=[{"name": "client", "path": file_id}])
        held_out = EvalEvent(step=1, sources={"client": SourceEval(loss=None, loss_tokens=0)})
        site.write(job_id, step(1), held_out, NoticeEvent(message="m"), MixEvent(step=1, weights={}, reason="r"))
        site.save(job_id, 10, client=1.0)
        site.succeed(job_id)
        site.submit(model=f"job:{job_id}", sources=[{"name": "client", "path": file_id}])  # keeps both from deletion
        (tmp_path / "schemathesis.toml").write_text(
            f"""
            [dictionaries.jobs]
            values = ["{job_id}", "{site.submit()}"]
            [dictionaries.files]
            values = ["{file_id}"]
            [parameters]
            "path.job_id" = {{ dictionary = "jobs", probability = 0.8 }}
            "path.file_id" = {{ dictionary = "files", probability = 0.8 }}
            "query.step" = 10
            "query.merged" = false
            "query.dry_run" = false
            "query.wait" = 0
            [phases.stateful]
            enabled = false
            [phases.coverage]
            unexpected-methods = ["PATCH"]
            # A spec has some thousand boundary values, and these two parse it as POST /v1/jobs does.
            [[operations]]
            include-name = ["POST /v1/inspections", "POST /v1/specs"]
            phases.coverage.enabled = false
            """
        )
        url = stack.enter_context(site.listening())
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        options = ["--seed=1", "--max-examples=15", f"--checks={checks}"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options]
        command += ["--generation-database=none", "--suppress-health-check=all", "--no-color"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "passed" in result.stdout
