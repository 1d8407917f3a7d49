import json
import re
import socket

import pytest

from mixtune.errors import UserError
from mixtune.runs.confinement import VARIABLE, current
from mixtune_service import server
from mixtune_service.settings import read_settings, without_secrets
from tests.service.evaluations import finish
from tests.service.site import spec

ROWS = {"file": ("rows.jsonl", b'{"text": "a"}\n')}
WITHOUT_A_KEY = {"/healthz", "/readyz", "/metrics"}


def routes(http):
    return [(method, path) for path, item in http.get("/openapi.json").json()["paths"].items() for method in item]


def source(path, **settings):
    return spec(sources=[{"name": "client", "path": str(path), **settings}])


def test_a_second_team_is_denied_on_every_route(site, http):
    red, blue, admin = site.key("red"), site.key("blue"), site.key("ops", admin=True)
    file_id = http.post("/v1/files", files=ROWS, headers=red).json()["id"]
    ids = {
        "file_id": file_id,
        "job_id": http.post("/v1/jobs", json=source(file_id, synthesize=True), headers=red).json()["id"],
        "inspection_id": http.post("/v1/inspections", json=source(file_id), headers=red).json()["id"],
    }
    site.reconcile()
    site.save(ids["job_id"], 10)
    site.succeed(ids["job_id"])
    ids["push_id"] = http.post(f"/v1/jobs/{ids['job_id']}/pushes", json={"repo": "a/b"}, headers=red).json()["id"]
    ids["webhook_id"] = http.post("/v1/webhooks", json={"url": "https://hooks.example"}, headers=red).json()["id"]
    site.run(ids["job_id"]).report_file.write_bytes(b"<p>A report.</p>")
    site.run(ids["job_id"]).synthesized_rows(0, "client").write_bytes(b"{}")
    before = site.job(ids["job_id"])
    evaluation_id = http.post("/v1/evaluations", json={"models": ["a/b"], "data": file_id}, headers=red).json()["id"]
    site.reconcile()
    finish(site, evaluation_id)
    ids["sweep_id"] = http.post("/v1/jobs", json=spec(sweep={"seed": [1, 2]}), headers=red).json()["sweep"]

    for method, template in routes(http):
        own = {"job_id": evaluation_id} if template.startswith("/v1/evaluations") else {}
        path = template.format(**ids | own, name="HF_TOKEN", team="red", model=f"job:{ids['job_id']}")
        if path in WITHOUT_A_KEY:
            assert not re.search("|".join([r"\bred\b", *ids.values()]), http.get(path).text)
            continue
        assert http.request(method, path).status_code == 401, path
        answer = http.request(method, path, headers=blue)
        if "_id}" in template or "{model}" in template:
            assert answer.status_code == (401 if (method, path[-7:]) == ("post", "/events") else 404), path
        else:
            assert not any(one in answer.text for one in ids.values()), path
        if method == "get":
            assert [http.get(path, headers=key).status_code for key in (red, admin)] == [200, 200], path
    stream = http.get(f"/v1/jobs/{ids['job_id']}/events", headers=blue | {"Accept": "text/event-stream"})
    assert stream.status_code == 404
    assert site.job(ids["job_id"]) == before

    theirs = [
        source(file_id),
        source("hf://datasets/a/b", eval_path=file_id),
        spec(model=f"job:{ids['job_id']}"),
        spec(model={"path": "a/b", "chat_template": file_id}),
        spec(model={"path": "a/b", "tokenizer": file_id}),
    ]
    for route in ("/v1/jobs", "/v1/inspections"):
        for body in theirs:
            assert "There is no" in http.post(route, json=body, headers=blue).json()["error"]["message"]
            assert http.post(route, json=body, headers=red).status_code == 201
    request = {"model": "a/b", "training_file": file_id}
    assert http.post("/v1/fine_tuning/jobs", json=request, headers=blue).json()["error"]["param"] == "training_file"


def test_a_revoked_key_is_refused_and_revoking_the_last_does_not_open_the_service(site, http):
    key = site.key("red")
    assert http.get("/v1/jobs", headers=key).status_code == 200
    site.store.keys.revoke(site.store.keys.all()[0].id)
    assert [http.get("/v1/jobs", headers=headers).status_code for headers in (key, {})] == [401, 401]


def test_without_keys_only_programs_on_this_machine_are_served(site, http):
    ours = [{}, {"Host": "localhost:8000", "Origin": "http://localhost:8000"}, {"Host": "[::1]:8000"}]
    foreign = [
        {"Host": "rebound.invalid"},
        {"Host": "127.0.0.1.rebound.invalid"},
        {"Origin": "https://page.invalid"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
    ]
    statuses = [http.post("/v1/jobs", json=spec(), headers=headers).status_code for headers in ours + foreign]
    assert statuses == [201] * len(ours) + [403] * len(foreign)
    elsewhere = site.http(peer="another-machine")
    assert elsewhere.get("/v1/jobs").status_code == 403
    assert elsewhere.get("/v1/jobs", headers=site.key("red") | {"Host": "mixtune.invalid"}).status_code == 200


def test_without_keys_the_service_refuses_to_listen_beyond_loopback(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It went on to listen."))
    with pytest.raises(UserError, match="mixtune keys create"):
        server._listen("0.0.0.0", 0, open_to_all=True)


def test_a_spec_reads_only_what_the_operator_allows(make_site, tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    (allowed / "link").symlink_to(tmp_path / "secret")
    web = "http://127.0.0.1:9"  # never contacted: nothing runs here
    site = make_site(allowed_paths=f"{allowed}, {web}/open", storage=str(allowed / "storage"))
    http = site.http()

    for path in (allowed / "rows.jsonl", allowed / "*.jsonl", f"{web}/open/rows.jsonl", "hf://datasets/a/b"):
        assert http.post("/v1/jobs", json=source(path)).status_code == 201
    for path in (
        tmp_path / "secret",
        f"{allowed}/../secret",
        f"{allowed}/**/../secret",
        f"{allowed}-too/rows.jsonl",
        allowed / "link",
        allowed / "storage" / "files",
        f"file://{tmp_path}/secret",
        "../secret",
        "~/secret",
        f"{web}/open/../closed",
        "http://user:password@127.0.0.1:9/open/rows.jsonl",
    ):
        bodies = {
            "sources[0].path": source(path),
            "sources[0].eval_path": source(allowed / "rows.jsonl", eval_path=str(path)),
            "model.path": spec(model=str(path)),
            "model.tokenizer": spec(model={"path": "a/b", "tokenizer": str(path)}),
            "model.chat_template": spec(model={"path": "a/b", "chat_template": str(path)}),
        }
        for param, body in bodies.items():
            answer = http.post("/v1/jobs", json=body)
            assert (answer.status_code, answer.json()["error"]["param"]) == (400, param), path
            assert "user:password" not in answer.text


@pytest.mark.parametrize("model", [{"path": "a/b", "trust_remote_code": True}, {"factory": "mine.model:build"}])
def test_a_callers_code_runs_only_once_the_operator_allows_it(make_site, model):
    for route in ("/v1/jobs", "/v1/inspections"):
        assert "MIXTUNE_ALLOW_CODE" in make_site().http().post(route, json=spec(model=model)).text
    assert make_site(allow_code=True).http().post("/v1/jobs", json=spec(model=model)).status_code == 201


def test_a_run_is_confined_to_its_own_inputs_and_rays_record_holds_no_secret(site, http, monkeypatch):
    key = site.key("red")
    mine, other = (http.post("/v1/files", files=ROWS, headers=key).json()["id"] for _ in range(2))
    job_id = http.post("/v1/jobs", json=source(mine), headers=key).json()["id"]
    neighbour = site.start()
    submission = site.ray.started[0]

    record = json.dumps([submission.arguments, submission.environment])
    for secret in (key["Authorization"][7:], site.token(job_id)["Authorization"][7:], site.store.settings.database):
        assert secret not in record
    monkeypatch.setenv(VARIABLE, submission.environment[VARIABLE])
    places, files = site.store.places, site.store.files
    assert current().permits(str(places.content(files.find(mine))))
    assert current().permits(str(site.run(job_id).data))
    assert not current().permits(str(places.content(files.find(other))))
    assert not current().permits(str(site.run(neighbour)))
    assert not current().code


def test_a_jobs_token_reports_for_that_job_and_attempt_and_does_nothing_else(site, http):
    site.key("red")
    mine, other = site.start(), site.start()
    token = site.token(mine)

    def report(job_id):
        return http.post(f"/v1/jobs/{job_id}/events", json={"events": []}, headers=token).status_code

    assert (report(mine), report(other)) == (200, 401)
    assert http.get(f"/v1/jobs/{mine}", headers=token).status_code == 401
    site.end(mine, "FAILED", -9)
    assert (site.job(mine).status, report(mine)) == ("starting", 401)


def test_children_inherit_neither_the_database_nor_a_key(site):
    key = site.key("red")["Authorization"][7:]
    secret = {
        "MIXTUNE_DATABASE_URL": "x",
        "MIXTUNE_ADMIN_KEY": "x",
        "MIXTUNE_SECRETS_KEY": "x",
        "PGPASSWORD": "x",
        "OPENAI_API_KEY": key,
    }
    assert without_secrets({**secret, "HF_TOKEN": "t", "PATH": "/bin"}) == {"HF_TOKEN": "t", "PATH": "/bin"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALLOWED_PATHS", "data"),
        ("RAY_URL", "ray://head:10001"),
        ("ADMIN_KEY", "hunter2"),
        ("ALLOW_CODE", "maybe"),
        ("SECRETS_KEY", "hunter2"),
        ("SHARED_SECRETS", "HF_TOKEN=hunter2"),
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"MIXTUNE_{name}", value)
    with pytest.raises(UserError, match=f"MIXTUNE_{name}") as caught:
        read_settings()
    assert "hunter2" not in caught.value.message
