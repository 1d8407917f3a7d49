import json

import pytest
from typer.testing import CliRunner

from mixtune.cli.app import app
from mixtune.client import Client
from mixtune.errors import UserError
from mixtune.runs import confinement
from tests.service.evaluations import finish
from tests.service.site import SOURCES, spec

DATA = "hf://datasets/tests/rows"
JUDGE = "http://judge.invalid/v1"


def evaluation(*models, **settings):
    return {"models": [*models] or ["tests/model", "tests/other"], "data": DATA, **settings}


def test_an_evaluation_waits_for_its_job_and_runs_confined_on_the_cluster(
    make_site, database_url, tmp_path, monkeypatch
):
    site = make_site(database_url=database_url)
    trained, other = site.start(), site.start()
    (data := tmp_path / "test.csv").write_text("question,answer\na,b\n")
    with site.listening() as url, Client(url) as client:
        job = client.evaluate({"models": ["tests/model", f"job:{trained}"], "data": str(data)})
        site.reconcile()
        assert client.job(job.id).reason == f"Waiting for job {trained}, whose result it scores; it is starting."
        assert [one.id for one in client.jobs()] == [other, trained]
        assert [one.id for one in client.jobs(kind=None)] == [job.id, other, trained]
        with pytest.raises(UserError, match="has no result"):
            client.evaluation_result(job.id)

        site.succeed(trained)
        submission = site.ray.started[-1]
        assert (submission.id, submission.arguments[2]) == (f"{job.id}-1", "eval-job")
        with open(submission.arguments[3]) as file:
            sent = json.load(file)
        assert (sent["models"][1]["path"], sent["compute"]) == (str(site.run(trained)), {"device": "cpu"})
        with monkeypatch.context() as patch:
            patch.setenv(confinement.VARIABLE, submission.environment[confinement.VARIABLE])
            places = sent["data"]["path"], site.run(trained), site.run(other)
            assert [confinement.current().permits(str(place)) for place in places] == [True, True, False]
        with pytest.raises(UserError, match="still needs"):
            client.delete_job(trained)

        result = finish(site, job.id, "\x1b[31m[bold]tuned")
        assert client.evaluation_result(job.id) == result
        assert list(client.evaluation_predictions(job.id)) == result.examples
        shown = CliRunner().invoke(app, ["watch", job.id], env={"MIXTUNE_URL": url}).stdout
        assert "On a sample of 80 of 3,080 rows" in shown
        assert "90.0% (83.0 to 96.0)  +65.0 (+54.0 to +75.0)" in shown
        assert ("[bold]tuned" in shown, "\x1b" in shown) == (True, False)
        client.delete_job(job.id)


def test_what_only_training_has_is_refused_for_an_evaluation_and_other_teams_see_neither(site, http):
    ours, theirs = site.key("ours"), site.key("theirs")
    job_id = http.post("/v1/evaluations", json=evaluation(), headers=ours).json()["id"]
    trained = http.post("/v1/jobs", json=spec(), headers=ours).json()["id"]
    site.reconcile()
    finish(site, job_id)
    for part in ("summary", "report", "model", "metrics", "settings"):
        assert http.get(f"/v1/jobs/{job_id}/{part}", headers=ours).status_code == 409
    for path in (f"/v1/jobs/{job_id}/pause", f"/v1/jobs/{job_id}/resume", f"/v1/fine_tuning/jobs/{job_id}/cancel"):
        assert http.post(path, headers=ours).status_code == 409
    assert [job["id"] for job in http.get("/v1/fine_tuning/jobs", headers=ours).json()["data"]] == [trained]
    assert "has no model" in http.post("/v1/jobs", json=spec(model=f"job:{job_id}"), headers=ours).text
    for part in ("result", "predictions"):
        assert http.get(f"/v1/evaluations/{job_id}/{part}", headers=theirs).status_code == 404
    assert "There is no job" in http.post("/v1/evaluations", json=evaluation(f"job:{trained}"), headers=theirs).text


def judged(url):
    return spec(sources=[{**SOURCES[0], "metrics": "judge"}], eval={"judge": {"url": url, "model": "m"}})


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("evaluations", evaluation("/srv/model"), "models[0].path"),
        ("evaluations", evaluation(data="/srv/rows.csv"), "data.path"),
        ("evaluations", evaluation(shots=1, shots_from="/srv/rows.csv"), "shots_from"),
        ("evaluations", evaluation({"path": "a/b", "trust_remote_code": True}), "models[0].trust_remote_code"),
        ("evaluations", evaluation(data={"path": DATA, "metrics": "m.py:f"}), "data.metrics"),
        ("evaluations", evaluation(judge={"url": "http://other.invalid/v1", "model": "m"}), "judge.url"),
        ("jobs", spec(sources=[{**SOURCES[0], "metrics": "m.py:f"}]), "sources[0].metrics"),
        ("jobs", spec(eval={"benchmarks": ["hf://datasets/a/b/task.yaml"]}), "eval.benchmarks"),
        ("jobs", judged(f"{JUDGE}2"), "eval.judge.url"),
        ("jobs", judged(f"{JUDGE}/../admin"), "eval.judge.url"),
        ("jobs", judged("http://judge.invalid:8/v1"), "eval.judge.url"),
        ("jobs", judged(JUDGE), None),
        ("jobs", spec(eval={"benchmarks": ["hellaswag"]}), None),
    ],
)
def test_only_the_operators_places_judges_and_leave_for_code_are_admitted(make_site, route, body, param):
    with make_site(allowed_judges=JUDGE).http() as http:
        answer = http.post(f"/v1/{route}", json=body)
    assert (answer.status_code, answer.json().get("error", {}).get("param")) == (400 if param else 201, param)
