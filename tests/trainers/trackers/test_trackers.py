"""The real libraries, in the processes that a driver starts. All of them stay on this machine."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from cryptography.fernet import Fernet

from mixtune.errors import UserError
from mixtune.runs.event_log import EventLog
from mixtune.runs.events import EvalEvent, SourceEval, StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.team_secrets import PROVIDER_OF, TeamAccess, tracker_environment
from mixtune.spec import parse_spec
from mixtune_trainers.driver import run as driver
from mixtune_trainers.trackers import feed
from mixtune_trainers.trackers.feed import Trackers
from mixtune_trainers.trackers.points import source_labels
from tests.service.site import spec, step
from tests.support.programs import wait_until
from tests.trainers.trackers.readers import mlflow_run, tensorboard_scalars, wandb_history

LOSSES = [(1, 4.0), (2, 3.5), (3, 3.0), (4, 2.5), (5, 2.0)]
TEAM_SECRETS = {"MLFLOW_TRACKING_TOKEN": "token-of-red", "WANDB_API_KEY": "1a" * 20}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feed, "FAREWELL_SECONDS", 300)


def run_folder(place):
    folder = RunFolder(Location(place))
    folder.write_spec(parse_spec(spec(name="ferries", train={"steps": 5})))
    return folder


def evaluation(at, loss):
    return EvalEvent(step=at, sources={"client": SourceEval(loss=loss, loss_tokens=9, metrics={"margin": at})})


def steps(first, last):
    events = [step(number, loss=loss) for number, loss in LOSSES[first - 1 : last]]
    for event in events:
        event.sources["client"].metrics = {"preference_accuracy": 0.5 if event.step == 4 else None}
    return events


def drive(folder, names, *events, new=False, meanwhile=lambda trackers: None):
    with Trackers(names, folder, new=new) as trackers, EventLog(folder, trackers.send) as log:
        for event in events:
            log.append(event)
            log.flush()
        meanwhile(trackers)


def begin(folder, names, **options):
    """Its driver dies after step 3, with a checkpoint at step 2."""
    drive(folder, names, StatusEvent(status="running", step=0), evaluation(0, 5.0), *steps(1, 3), new=True, **options)


def finish(folder, names, **options):
    ending = [evaluation(5, 1.5), StatusEvent(status="succeeded")]
    drive(folder, names, StatusEvent(status="running", step=2), *steps(3, 5), *ending, **options)


def assert_whole(metrics):
    assert metrics["train/loss"] == metrics["train/source_loss/client"] == LOSSES
    assert metrics["eval/loss/client"] == [(0, 5.0), (5, 1.5)]
    assert metrics["train/preference_accuracy/client"] == [(4, 0.5)]
    assert metrics["eval/margin/client"] == [(0, 0), (5, 5)]


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.credentials.add(self.headers["Authorization"])
        self.send_response(403)
        self.end_headers()
        self.wfile.write(f"Not for {self.headers['Authorization']}".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def refusing_server():
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.credentials = set()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def team_on_the_operators_node(monkeypatch, tmp_path):
    """A run of the service, whose node has the operator's keys in each place where the libraries look."""
    (Location(tmp_path) / ".mlflow/credentials").write_bytes(
        b"[mlflow]\nmlflow_tracking_username = operator\nmlflow_tracking_password = secret\n"
    )
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login operator password secret\n")
    operators = ["MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "WANDB_API_KEY"]
    key = Fernet.generate_key().decode()
    (tmp_path / "secrets").write_bytes(Fernet(key).encrypt(json.dumps(TEAM_SECRETS).encode()))
    variables = {"HOME": str(tmp_path), "NETRC": str(tmp_path / ".netrc"), **dict.fromkeys(operators, "operator")}
    for name, value in (variables | TeamAccess("red", (), str(tmp_path / "secrets"), key).as_environment()).items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.usefixtures("team_on_the_operators_node")
def test_each_tracker_has_one_run_with_each_step_once_after_a_resume_and_an_outage(
    tmp_path, monkeypatch, caplog, refusing_server
):
    folder, names = run_folder(tmp_path / "out"), ["tensorboard", "mlflow", "wandb"]
    store = os.environ["MLFLOW_TRACKING_URI"]

    def is_warned_once(trackers):
        [warning] = wait_until(trackers.warnings, what="a warning")
        assert warning.startswith("mlflow is not getting this run's metrics")
        assert "Not for Bearer <MLFLOW_TRACKING_TOKEN>" in warning
        assert trackers.warnings() == []

    begin(folder, names)
    folder.write_spec(folder.read_spec().changed({"compute.workers": 2}))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://operator:secret@127.0.0.1:{refusing_server.server_port}")
    finish(folder, names, meanwhile=is_warned_once)
    assert "mlflow lacks the end of this run" in caplog.text
    assert refusing_server.credentials == {f"Bearer {TEAM_SECRETS['MLFLOW_TRACKING_TOKEN']}"}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    drive(folder, ["mlflow"])

    assert_whole(tensorboard_scalars(folder.tensorboard))
    run, metrics = mlflow_run(store)
    assert_whole(metrics)
    assert (run.info.run_name, run.info.status, run.data.params["train.steps"]) == ("ferries", "FINISHED", "5")
    parts = sorted((tmp_path / "out" / "wandb").glob("offline-run-*/*.wandb"))
    assert_whole(wandb_history(parts))
    assert len({part.name for part in parts}) == 1, "the name holds the run's id"
    stored = str([caplog.text, *(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())])
    assert not any(secret in stored for secret in TEAM_SECRETS.values())


@pytest.mark.usefixtures("team_on_the_operators_node")
def test_a_trackers_process_has_only_the_teams_key_for_it():
    environment = tracker_environment("wandb")
    assert {name: environment[name] for name in PROVIDER_OF if environment.get(name)} == {"WANDB_API_KEY": "1a" * 20}


def test_a_follower_that_hangs_holds_up_neither_the_events_nor_the_exit(tmp_path, monkeypatch, caplog):
    (tmp_path / "tensorboard.py").write_text("import time\ntime.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(feed, "FAREWELL_SECONDS", 0.2)
    with Trackers(["tensorboard"], run_folder(tmp_path / "out"), new=True) as trackers:
        trackers.send([step(1)] * 5000)  # far more than a pipe holds
    assert "tensorboard lacks the end of this run (it is too slow)" in caplog.text


def test_a_tracker_gets_the_steps_that_follow_a_sigterm_to_all_of_the_jobs_processes(tmp_path, caplog):
    folder = run_folder(tmp_path / "out")
    with Trackers(["tensorboard"], folder, new=False) as trackers, EventLog(folder, trackers.send) as log:
        wait_until((folder.trackers / "tensorboard.json").exists)
        [follower] = [one for one in psutil.Process().children() if str(folder) in one.cmdline()]
        follower.terminate()
        for event in steps(1, 5):
            log.append(event)
        log.flush()
    assert not caplog.text
    assert tensorboard_scalars(folder.tensorboard)["train/loss"] == LOSSES


def test_a_start_with_mended_settings_replaces_the_curves_and_its_resume_continues_them(tmp_path):
    folder = run_folder(tmp_path / "out")
    drive(folder, ["tensorboard"], evaluation(0, 9.0), step(1, loss=9.0), StatusEvent(status="failed"), new=True)
    (users := folder.tensorboard / "events.out.tfevents.1798218000.laptop.1234.0").write_bytes(b"")
    begin(folder, ["tensorboard"])
    assert users.exists()
    users.delete()
    finish(folder, ["tensorboard"])
    assert_whole(tensorboard_scalars(folder.tensorboard))


@pytest.mark.slow
def test_a_tracker_that_is_added_on_a_resume_gets_the_whole_run_also_in_a_bucket(s3_bucket, tmp_path):
    folder = run_folder(s3_bucket)
    begin(folder, [])
    finish(folder, ["tensorboard"])
    folder.tensorboard.copy_to(Location(tmp_path / "copy"))
    assert_whole(tensorboard_scalars(tmp_path / "copy"))


def test_a_missing_library_is_refused_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'mixtune\[wandb\]'") as refusal:
        driver.train(
            parse_spec(spec(trackers=["tensorboard", "WandB"])), RunFolder(Location("out")), "auto", None, None
        )
    assert refusal.value.param == "trackers"
    assert not (tmp_path / "out").exists()


def test_sources_whose_names_differ_only_in_signs_keep_their_own_metrics():
    assert list(source_labels(["a/b", "a b", "<é>", ".."]).values()) == ["a_b", "a_b_", "_é_", "_"]
