"""GGUF downloads and pushes. The test plays the `mixtune` command, which `tests/trainers/export` runs."""

import subprocess
import threading

import pytest

from mixtune.runs.storage import Location
from mixtune.runs.summary import GgufSummary, Pushed
from mixtune_service.task_runner import TaskRunner

PUSHED = Pushed(repo="acme/bot", url="http://127.0.0.1/acme/bot", commit="c" * 40, private=True)


def finished(site):
    job_id = site.start()
    site.save(job_id, 10)
    site.succeed(job_id)
    return job_id


def run_tasks(site, code=0, stdout="", stderr=""):
    """Gives each command that was run, without its run folder."""
    commands, runner = [], TaskRunner(site.store, threading.Event())

    def run(task, arguments, allowed):
        commands.append([arguments[0], *arguments[2:]])
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    runner._run = run
    runner.run_waiting("export")
    return commands


def test_a_gguf_file_is_the_runs_own_or_is_exported_once(site, http):
    job_id = finished(site)
    run, path = site.run(job_id), f"/v1/jobs/{job_id}/model"
    (run.gguf / "model-f16.gguf").write_bytes(b"the run's own")
    own = GgufSummary(file="model-f16.gguf", quantize="f16", bytes=1)
    run.write_summary(run.read_summary().model_copy(update={"gguf": own}))
    assert b"the run's own" in http.get(path, params={"gguf": "f16"}).content
    for merged in (False, True):
        assert http.get(path, params={"gguf": "q4_k_m", "merged": merged, "wait": 0}).status_code == 202
    (command,) = run_tasks(site)
    assert command[:3] + command[-2:] == ["export", "--step", "10", "--quantize", "q4_k_m"]
    assert http.get(path, params={"gguf": "q5"}).status_code == 400


def test_an_export_goes_once_its_checkpoint_has_gone(site, http):
    job_id = site.start()
    exports = site.store.places.exports(site.job(job_id))
    folders = []
    for step in (10, 20, 30):
        site.save(job_id, step)
        site.run(job_id).checkpoint(step - 20).delete()
        assert http.get(f"/v1/jobs/{job_id}/model", params={"step": step, "wait": 0}).status_code == 202
        (command,) = run_tasks(site)
        (folder := Location(command[-1]) / "weights").write_bytes(b"weights")
        folders.append(folder.parent.name)
    assert {child.name for child in exports.children()} == set(folders[1:])


def test_a_model_that_is_whole_is_not_merged_again(site, http):
    job_id = finished(site)
    (site.run(job_id).model / "adapter_config.json").delete()
    assert b"weights.bin" in http.get(f"/v1/jobs/{job_id}/model", params={"merged": True, "wait": 0}).content


def test_a_push_tells_its_address_or_why_it_failed_and_only_to_its_team(site, http):
    job_id = finished(site)
    path = f"/v1/jobs/{job_id}/pushes"
    first = http.post(path, json={"repo": "acme/bot"}).json()["id"]
    assert run_tasks(site, 2, stderr="Error: No token.") == [["push", "--step", "10", "acme/bot", "--json"]]
    second = http.post(path, json={"repo": "acme/bot", "public": True, "merged": False, "gguf": "q8_0"}).json()["id"]
    assert run_tasks(site, stdout=PUSHED.model_dump_json())[0][5:] == ["--public", "--no-merge", "--gguf", "q8_0"]
    assert http.get(f"{path}/{first}").json()["error"] == "No token."
    assert http.get(f"{path}/{second}").json()["result"]["url"] == PUSHED.url
    assert http.get(f"/v1/jobs/{finished(site)}/pushes/{second}").status_code == 404
    other = site.key("other")
    assert http.get(f"{path}/{second}", headers=other).status_code == 404
    assert http.post(path, json={"repo": "acme/bot"}, headers=other).status_code == 404


@pytest.mark.parametrize(("body", "param"), [({"repo": "--help/x"}, "repo"), ({"repo": "a/b", "step": 3}, "step")])
def test_a_wrong_push_is_refused_at_once(site, http, body, param):
    assert http.post(f"/v1/jobs/{finished(site)}/pushes", json=body).json()["error"]["param"] == param
