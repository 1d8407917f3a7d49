"""Which token a team's run really sends, from a node that holds the operator's in every place that a library reads."""

import json
import os
import subprocess
import sys

import pytest
from sqlalchemy import select

from mixtune.runs import confinement
from mixtune_service.store.tables import team_secrets
from tests.service.hub import MODEL, PrivateHub
from tests.service.site import spec

RED, OPERATOR = "hf_of_team_red", "hf_of_the_operator"
SECRETS_KEY = "0123456789abcdef" * 2
FETCH = f"""
from mixtune.runs.base_model import fetch
from mixtune.spec import ModelSpec
fetch(ModelSpec(path="{MODEL}"), weights=False)
"""


def put(http, key, value, name="HF_TOKEN"):
    return http.put(f"/v1/secrets/{name}", json={"value": value}, headers=key)


def sources(http, key):
    return {one["name"]: one["source"] for one in http.get("/v1/secrets", headers=key).json()["data"] if one["source"]}


def start(site, http, key):
    """The job, and what Ray was given for it. The cluster is left free."""
    job_id = http.post("/v1/jobs", json=spec(), headers=key).json()["id"]
    site.ray.room.nodes[0]["CPU"] += 1
    site.reconcile()
    return job_id, site.ray.started[-1]


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    with PrivateHub(tmp_path / "model", RED, OPERATOR) as hub:
        yield hub


@pytest.fixture
def node(hub, tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/token").write_text(OPERATOR)
    for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    tokens = {"HF_TOKEN": OPERATOR, "HUGGING_FACE_HUB_TOKEN": OPERATOR}
    for name, value in {**hub.environment, **tokens, "HF_HOME": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)


def test_a_secret_is_stored_encrypted_for_one_team_and_never_shown(make_site, database_url, caplog):
    caplog.set_level("INFO", "mixtune_service")
    site = make_site(database_url=database_url, secrets_key=SECRETS_KEY)
    http, red, blue = site.http(), site.key("red"), site.key("blue", admin=True)
    answers = [put(http, red, "hf_first"), put(http, red, f" {RED}\n"), http.get("/v1/secrets", headers=red)]
    answers += [put(http, red, bad) for bad in ("", f"{RED}\nx", f"{RED} x", RED * 1000, [RED])]
    answers += [put(http, red, RED, name) for name in ("LD_PRELOAD", "WANDB_BASE_URL")]
    assert [answer.status_code for answer in answers] == [200] * 3 + [400] * 7
    assert (sources(http, red), sources(http, blue)) == ({"HF_TOKEN": "team"}, {})
    assert http.delete("/v1/secrets/HF_TOKEN", headers=blue).status_code == 404

    job_id, submission = start(site, http, red)
    with site.store.database.read() as connection:
        rows = connection.execute(select(team_secrets)).all()
    stored = [file.read_bytes() for file in site.store.settings.home.rglob("*") if file.is_file()]
    assert RED not in str([[answer.text for answer in answers], rows, stored, submission, caplog.text])
    assert site.store.secrets.decrypt(*site.store.secrets.of_team("red")) == RED

    site.succeed(job_id)
    assert not site.store.places.launch_folder(site.job(job_id)).exists()
    assert http.delete("/v1/secrets/HF_TOKEN", headers=red).is_success
    assert sources(http, red) == {}


def test_a_run_sends_its_teams_token_or_none_and_no_cache_serves_what_another_token_fetched(make_site, hub, node):
    site = make_site(shared_secrets="hub:ops")
    http, keys = site.http(), {team: site.key(team) for team in ("red", "ops", "blue", "green")}
    put(http, keys["red"], RED)
    put(http, keys["green"], "hf_without_access")

    def fetches(team):
        hub.tokens.clear()
        environment = os.environ | start(site, http, keys[team])[1].environment
        done = subprocess.run([sys.executable, "-c", FETCH], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 or "mixtune secrets set HF_TOKEN" in done.stderr, done.stderr
        return done.returncode == 0, *set(hub.tokens)

    assert list(map(fetches, keys)) == [(True, RED), (True, OPERATOR), (False, None), (False, "hf_without_access")]


def test_the_operators_are_shared_as_the_operator_says_and_with_everyone_until_there_are_keys(make_site):
    site = make_site(shared_secrets="mlflow, wandb:red")
    http = site.http()
    assert len(sources(http, {})) == 5
    assert not any("TOKEN" in name or "SECRETS" in name for name in start(site, http, {})[1].environment)

    red, blue = site.key("red"), site.key("blue")
    put(http, red, "a token", "MLFLOW_TRACKING_PASSWORD")
    assert sources(http, red) == {"WANDB_API_KEY": "operator", "MLFLOW_TRACKING_PASSWORD": "team"}
    assert sorted(sources(http, blue)) == [f"MLFLOW_TRACKING_{name}" for name in ("PASSWORD", "TOKEN", "USERNAME")]


def test_an_allowed_folder_does_not_open_the_credentials_inside_it(make_site, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub/mixtune-teams/anonymous"))
    site = make_site(allowed_paths=f"{tmp_path},{tmp_path}/hub/models--open")
    for name, value in start(site, site.http(), site.key("blue"))[1].environment.items():
        monkeypatch.setenv(name, value)
    names = ["rows.jsonl", "hub/models--open/x", ".netrc", "cache/token", "hub/models--x", "hub/mixtune-teams/team-red"]
    assert [confinement.current().permits(str(tmp_path / name)) for name in names] == [True] * 2 + [False] * 4


def test_sqlite_keeps_a_private_key_file_and_a_job_names_the_secret_that_another_key_cannot_open(make_site):
    site = make_site()
    key = site.key("red")
    put(site.http(), key, RED)
    assert (site.store.settings.home / "mixtune.db.key").stat().st_mode & 0o777 == 0o600

    changed = make_site(secrets_key=SECRETS_KEY)
    job_id = changed.http().post("/v1/jobs", json=spec(), headers=key).json()["id"]
    changed.reconcile()
    assert (changed.job(job_id).status, changed.ray.started) == ("failed", [])
    assert "mixtune secrets set HF_TOKEN" in changed.job(job_id).reason
    put(changed.http(), key, RED)
    changed.http().post(f"/v1/jobs/{job_id}/resume", headers=key)
    changed.reconcile()
    assert json.loads(changed.ray.started[0].environment["MIXTUNE_TEAM_SECRETS"])["file"]


def test_postgresql_stores_no_secret_without_a_key_that_all_replicas_have(make_site, postgres):
    refusal = put(make_site(database_url=postgres.new_database()).http(), {}, RED)
    assert (refusal.status_code, "MIXTUNE_SECRETS_KEY" in refusal.text) == (409, True)
