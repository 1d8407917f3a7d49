"""The Python client and the commands, over real HTTP."""

import io
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from mixtune.cli.app import main
from mixtune.client import ApiError, Client, NoticeEvent, ServiceError, StatusEvent, api
from mixtune.errors import UserError
from mixtune_service.api import downloads
from tests.service.site import step
from tests.support.programs import free_port, wait_until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(api, "_POLL_SECONDS", 0.05)


@pytest.fixture
def client(site, monkeypatch):
    with site.listening() as url, Client(url) as client:
        monkeypatch.setenv("MIXTUNE_URL", url)
        monkeypatch.setenv("MIXTUNE_HOME", str(site.store.settings.home))
        yield client


@pytest.fixture
def run(client, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mixtune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run


def write_spec(folder, *paths, **settings):
    sources = [{"name": f"source{index}", "path": path} for index, path in enumerate(paths)]
    (folder / "job.json").write_text(json.dumps({"model": "tests/model", "sources": sources, **settings}))
    return folder / "job.json"


def test_submit_uploads_files_folders_and_globs_once_each(site, client, tmp_path):
    for name in ("a.jsonl", "rows/b.jsonl", "rows/deep/c.jsonl", "rows/deep/d.txt", "rows/.git/HEAD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    job = client.submit(write_spec(tmp_path, "a.jsonl", "rows", "rows/**/*.jsonl", "./a.jsonl", "hf://datasets/a/b"))

    one, folder, matched, again, hub = (source["path"] for source in job.spec["sources"])
    assert (again, hub) == (one, "hf://datasets/a/b")
    assert b"".join(client.file_content(one)) == b"a.jsonl"
    folder, matched = (site.store.places.content(site.store.files.find(id)) for id in (folder, matched))
    assert list(folder.files()) == ["b.jsonl", "deep/c.jsonl", "deep/d.txt"]
    assert list(matched.files()) == ["b.jsonl", "deep/c.jsonl"]
    assert (matched / "deep/c.jsonl").read_bytes() == b"rows/deep/c.jsonl"


def test_a_refused_submission_names_the_missing_file_and_leaves_no_upload(client, tmp_path):
    (tmp_path / "a.jsonl").write_text("rows")
    with pytest.raises(UserError, match=r"sources\[1\].path: there is no file at .*typo.jsonl"):
        client.submit(write_spec(tmp_path, "a.jsonl", "typo.jsonl"))
    assert list(client.files()) == []


def test_a_submission_whose_answer_is_lost_is_repeated_and_makes_one_job(client, tmp_path, monkeypatch):
    post, answers = client._post, []

    def lose_the_first_answer(*arguments, **options):
        answers.append(post(*arguments, **options))
        if len(answers) == 1:
            raise ServiceError("No answer.")
        return answers[-1]

    monkeypatch.setattr(client, "_post", lose_the_first_answer)
    assert [client.submit(write_spec(tmp_path, "hf://datasets/a/b"))] == list(client.jobs())
    assert len(answers) == 2


def test_follow_gives_every_event_once_across_a_restart_of_the_service(site):
    port, job_id, seen, waits = free_port(), site.submit(), [], []
    with Client(f"http://127.0.0.1:{port}") as client, ThreadPoolExecutor(1) as thread:
        with pytest.raises(ServiceError, match="mixtune serve"):
            client.job(job_id)
        with site.listening(port):
            following = thread.submit(lambda: [seen.append(e.seq) for e in client.follow(job_id, on_wait=waits.append)])
            wait_until(lambda: waits, 30)
            site.reconcile()
            site.write(job_id, step(1), step(2))
            site.reconcile()
            wait_until(lambda: len(seen) == 2, 30)
        wait_until(lambda: "Reconnecting" in waits[-1], 30)
        site.write(job_id, *map(step, range(3, 250)))
        site.succeed(job_id)
        with site.listening(port):
            following.result(timeout=30)
    assert seen == list(range(1, 251))
    assert waits[0] == "Waiting for its turn."


def test_a_download_is_whole_or_absent(site, client, tmp_path, monkeypatch):
    job_id = site.start()
    site.save(job_id, 4)
    with pytest.raises(ApiError, match=r"no final model.*steps 4"):
        client.download(job_id, tmp_path / "model")
    site.succeed(job_id)
    with pytest.raises(ApiError, match="no checkpoint at step 5"):
        client.download(job_id, tmp_path / "model", step=5)

    folder = client.download(job_id, tmp_path / "model")
    assert (folder / "extra/weights.bin").read_bytes() == bytes(range(256)) * 7
    with pytest.raises(UserError, match="not an empty folder"):
        client.download(job_id, folder)

    whole = downloads.pack
    monkeypatch.setattr(downloads, "pack", lambda *arguments: iter(list(whole(*arguments))[:3]))
    with pytest.raises(ServiceError, match="broke off"):
        client.download(job_id, tmp_path / "cut" / "model")
    assert list((tmp_path / "cut").iterdir()) == []

    site.run(job_id).model.delete()
    with pytest.raises(ApiError, match="gone from the service's storage"):
        client.download(job_id, tmp_path / "empty")


def test_a_download_says_that_it_waits_for_an_export(site, client, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_EXPORT_POLL_SECONDS", 0)
    job_id, told, tasks = site.start(), [], site.store.tasks
    site.save(job_id, 4)

    def play_the_task_runner(message):
        told.append(message)
        if len(told) == 1:
            tasks.lease("export", 1e10)
        else:
            (site.store.places.exports(site.job(job_id)) / "made" / "config.json").write_bytes(b"{}")
            tasks.save(replace(tasks.find(f"{job_id}-1-step-4"), status="succeeded", result={"folder": "made"}))

    assert (client.download(job_id, tmp_path / "model", step=4, on_wait=play_the_task_runner) / "config.json").exists()
    assert told == ["Waiting for other exports to finish.", "Exporting the model."]


def test_follow_gives_up_on_a_service_that_stays_away(site, monkeypatch):
    monkeypatch.setattr(api, "_RECONNECT_SECONDS", 0)
    job_id = site.submit()
    with (
        ExitStack() as serving,
        Client(serving.enter_context(site.listening())) as client,
        pytest.raises(ServiceError, match=f"{job_id} may still be going"),
    ):
        list(client.follow(job_id, on_wait=lambda reason: serving.close()))


def test_no_command_prints_a_users_escape_codes_raw(site, client, run, tmp_path):
    text = "a\x1b]0;title\x07\x1b[2J\x9b2J\u202e\rb"
    (tmp_path / "c\x9b2J.jsonl").write_text("rows")
    job_id = client.submit(write_spec(tmp_path, "c\x9b2J.jsonl", name=text)).id
    site.reconcile()
    site.write(job_id, NoticeEvent(message=text), StatusEvent(status="failed", reason=text))
    site.end(job_id, "FAILED", 1, f"\x1b[31m{text}\x1b[0m\n")
    commands = [["jobs"], ["files"], ["watch", job_id]]
    printed = [run(*command, *option) for command in commands for option in ([], ["--json"])] + [run("logs", job_id)]
    run("keys", "create", "--name", text)
    for _, out, errors in [*printed, run("keys", "list")]:
        assert "2J" in out + errors
        assert (out + errors).replace("\n", "").isprintable()


def test_delete_goes_on_past_a_refusal_so_that_it_can_be_run_again(site, run):
    done, running = site.start(), site.start()
    site.succeed(done)
    assert run("delete", running, done)[0] == 2
    site.succeed(running)
    assert run("delete", done, running)[0] == 2
    assert (site.job(done), site.job(running)) == (None, None)


def test_a_secret_comes_from_a_pipe_and_never_from_the_command_line(site, client, run, monkeypatch):
    for arguments in (["HF_TOKEN", "hf_mine"], ["HF_TOKEN=hf_mine"], ["hf_mine"]):
        code, _, errors = run("secrets", "set", *arguments)
        assert (code, "hf_mine" in errors) == (2, False)
    monkeypatch.setattr(sys, "stdin", io.StringIO("hf_mine\n"))
    assert run("secrets", "set", "HF_TOKEN")[0] == 0
    assert list(map(site.store.secrets.decrypt, site.store.secrets.of_team("default"))) == ["hf_mine"]
    assert re.search(r"HF_TOKEN +your team's", run("secrets", "list")[1])
    assert run("secrets", "delete", "HF_TOKEN")[0] == 0
    assert {secret.source for secret in client.secrets()} == {"operator"}


def test_logs_are_live_and_then_outlive_the_cluster(site, client):
    job_id = site.start()
    site.end(job_id, "FAILED", -9, "first\n")
    site.ray.output[f"{job_id}-2"] = "second\n"
    assert client.logs(job_id) == "first\nsecond\n"
    site.end(job_id, "FAILED", 2, "second\nError: No.\n")
    site.ray.is_away = True
    assert client.logs(job_id) == "first\nsecond\nError: No.\n"


def test_the_commands_steer_a_job_and_show_its_name_as_typed(site, run, tmp_path):
    spec = write_spec(tmp_path, "hf://datasets/a/b", name="[bold]x[/] \x1b[2J")
    job_id = run("submit", spec, "--set", "train.steps=10")[1].strip()
    assert "[bold]x[/] \\x1b[2J: Waiting for its turn." in run("jobs")[1]
    assert run("pause", job_id)[1] == f"Job {job_id} is paused.\n"
    assert run("watch", job_id)[0] == 143
    resumed = json.loads(run("resume", job_id, "--set", "compute.workers=[1, 2]", "--json")[1])
    assert (resumed["status"], resumed["spec"]["compute"]) == ("queued", {"workers": [1, 2]})

    site.reconcile()
    site.write(job_id, step(1))
    site.succeed(job_id)
    code, out, _ = run("watch", job_id, "--json")
    assert (code, [json.loads(line)["type"] for line in out.splitlines()]) == (0, ["step", "status"])
    assert run("logs", job_id)[1] == "the log\n"
    assert run("download", job_id, "-o", tmp_path / "model")[1] == f"{tmp_path / 'model'}\n"
    assert run("cancel", job_id)[::2] == (
        2,
        f"Error: Job {job_id} has already succeeded, so there is nothing to cancel.\n",
    )
    assert run("delete", job_id)[0] == 0
    assert json.loads(run("jobs", "--json")[1]) == []


@pytest.mark.parametrize(("driver_exit", "code"), [(2, 2), (127, 1)])
def test_watch_exits_as_train_would(site, run, driver_exit, code):
    job_id = site.start()
    while not site.job(job_id).is_finished:
        site.end(job_id, "FAILED", driver_exit, "Error: The cause.")
    exit_code, _, errors = run("watch", job_id)
    assert (exit_code, "The cause." in errors) == (code, True)


def test_keys_are_made_listed_and_revoked(run, monkeypatch):
    assert run("keys", "create", "--team", "../x")[0] == 2
    made = json.loads(run("keys", "create", "--team", "red", "--json")[1])
    assert "MIXTUNE_API_KEY" in run("jobs")[2]
    monkeypatch.setenv("MIXTUNE_API_KEY", made["key"])
    assert run("jobs")[0] == 0
    listed = run("keys", "list")[1]
    assert made["id"] in listed
    assert made["key"] not in listed
    run("keys", "revoke", made["id"])
    assert "revoked" in run("jobs")[2]
