"""A head, two worker nodes and the API, with the manifests' variables and an S3 server as their only common storage."""

import json
import math
import os
import shutil
import subprocess
from contextlib import ExitStack

import openai
import pytest

from mixtune.runs.event_log import read_events
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec, parse_spec
from tests.deploy.image import image_environment
from tests.deploy.laptop import Laptop, output_of
from tests.deploy.manifests import ROOT, Build, container, documented_secrets
from tests.service.hub import MODEL, PrivateHub
from tests.support.cluster import Cluster
from tests.support.models import tiny_tokenizer
from tests.support.own_model import save_own_model
from tests.support.postgres import Postgres
from tests.support.programs import wait_until
from tests.support.runs import STEPS_TO_HOLD, held_in_training, mixed_spec, write_rows, write_spec
from tests.support.service import ServiceProcess

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

STEPS = STEPS_TO_HOLD
SETTINGS = {"train": {"steps": STEPS, "batch_tokens": 200}, "eval": {"every": 1000}}
TEAM_TOKEN = "hf_of_team_red"


class Deployment:
    def __init__(self, folder, storage, database_url, hub):
        build, secrets = Build("overlays/nvidia"), documented_secrets()
        self.hub, self.allowed = hub, folder / "allowed"
        self.storage = Location(storage)
        self.key = secrets["mixtune-api"]["admin_key"]
        secrets["mixtune-reports"]["api_key"] = self.key
        secrets["mixtune-ray"]["auth_token"] = os.environ["RAY_AUTH_TOKEN"]
        secrets["mixtune-credentials"] |= {
            key: os.environ[key] for key in secrets["mixtune-credentials"] if "AWS" in key
        }
        image = {key: value for key, value in image_environment().items() if not value.startswith("/")}
        self._head_env, self._worker_env = (
            {**image, **build.environment(pod, secrets), **hub.environment} for pod in (build.head, *build.workers)
        )
        self.pre_stop = container(build.head)["lifecycle"]["preStop"]["exec"]["command"]
        self.cluster = self._new_cluster()

        self.api = ServiceProcess(folder / "api")
        given = {**image, **build.environment(build.api, secrets)}
        # Only what names a place in Kubernetes differs.
        places = {
            "MIXTUNE_RAY_URL": self.cluster.dashboard_url,
            "MIXTUNE_INTERNAL_URL": self.api.url,
            "MIXTUNE_DATABASE_URL": database_url,
            "MIXTUNE_STORAGE": str(self.storage),
            "HF_HOME": str(folder / "api-cache"),
        }
        assert places.keys() <= given.keys()
        allowed = f"{self.allowed},{hub.environment['HF_ENDPOINT']}/open"
        self.api.env |= given | places | hub.environment | {"MIXTUNE_ALLOWED_PATHS": allowed}

    def _new_cluster(self):
        cluster = Cluster(nodes=0, env=self._head_env)
        cluster.node_env["HF_HOME"] = f"{cluster.folder}/cache"
        return cluster

    def start(self, stack, nodes):
        stack.enter_context(self.cluster)
        caches = [f"{self.cluster.folder}/cache-{number}" for number in range(nodes)]
        added = [self.cluster.add_node(env={**self._worker_env, "HF_HOME": cache}) for cache in caches]
        self.api.start()
        stack.callback(self.api.kill)
        for node in added:
            node.wait()

    def replace(self, stack):
        """New pods behind the same addresses, with nothing from the old ones' disks."""
        assert self.api.stop() == 0
        shutil.rmtree(self.api.home, ignore_errors=True)
        old, self.cluster = self.cluster, self._new_cluster()
        self.cluster.dashboard_url = old.dashboard_url
        old.__exit__()
        self.start(stack, nodes=1)

    def held_in_training(self, folder, alive, nodes):
        """With one worker on each of `nodes` nodes."""

        def worker():
            workers = [found for node in self.cluster.nodes if (found := node.processes("ray::RayTrainWorker"))]
            assert list(map(len, workers)) == [1] * nodes
            return workers[0][0]

        return held_in_training(folder, alive, worker)


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def deployment(stack, s3_server, tiny_model, tmp_path_factory):
    database_url = stack.enter_context(Postgres()).new_database()
    hub, storage = stack.enter_context(PrivateHub(tiny_model, TEAM_TOKEN)), f"s3://{s3_server.bucket}/deployment"
    deployment = Deployment(tmp_path_factory.mktemp("deployment"), storage, database_url, hub)
    deployment.start(stack, nodes=2)
    return deployment


@pytest.fixture(scope="module")
def team_key(deployment):
    key = deployment.api.command("keys", "create", "--team", "red").stdout.strip()
    with deployment.api.client(key) as client:
        client.set_secret("HF_TOKEN", TEAM_TOKEN)
    return key


def assert_went_on_from_a_save(events, workers):
    """Every step once, in two stretches: none was lost or redone."""
    starts = [event for event in events if event.type == "status" and event.status == "running"]
    assert [start.workers for start in starts] == workers
    assert 0 < starts[1].step < STEPS
    assert [event.step for event in events if event.type == "step"] == list(range(1, STEPS + 1))


def test_the_doctor_examines_every_node(deployment):
    result = deployment.api.command("doctor", "--json")
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    checks = ["database", "secrets", "ray", "versions", "devices", "all-reduce", "storage", "hub"]
    assert {check: finding["level"] for check, finding in findings.items()} == dict.fromkeys(checks, "ok")
    assert "Timing an all-reduce." in result.stderr
    assert "Nodes up: 3" in findings["ray"]["message"]
    assert "between 2 nodes" in findings["all-reduce"]["message"]
    assert not [child for child in deployment.storage.children() if "doctor" in child.name]


def test_a_laptop_with_only_ray_trains_stops_and_resumes(deployment, s3_bucket, tmp_path):
    laptop, folder = Laptop(tmp_path, deployment.cluster.dashboard_url), RunFolder(Location(s3_bucket))
    assert "No module named mixtune" in output_of(laptop.python("-m", "mixtune"), code=1)
    project = laptop.project
    shutil.copy(ROOT / "examples/own_gpt.py", project)
    save_own_model(project / "own.pt")
    tiny_tokenizer().save_pretrained(project / "tokenizer")
    (project / "chat.jinja").write_text("{# ours #}" + tiny_tokenizer().chat_template)
    model = {
        "factory": "own_gpt:build",
        "weights": "own.pt",
        "weights_key": "model_state",
        "config_key": "model_config",
    }
    spec = json.loads(mixed_spec(project, {}, **SETTINGS).read_text())
    spec["model"] = {**model, "tokenizer": "tokenizer", "chat_template": "chat.jinja"}
    spec["sources"][0]["path"] = "client.jsonl"
    spec["sources"][1] |= {"path": "gen*.jsonl", "stream": True}
    write_spec(project / "job.yaml", **spec)

    def submit(name, *options):
        command = ["mixtune", "train", "job.yaml", *options]
        return laptop.ray_job("submit", "--working-dir", ".", "--submission-id", name, "--", *command)

    assert "inside Ray's temporary working folder" in output_of(submit("inside", "--output", "run"), code=1)

    options = ["--output", s3_bucket, "--service", deployment.api.url]
    first = submit("first", *options)
    with deployment.held_in_training(folder, lambda: first.poll() is None or pytest.fail(first.stdout.read()), nodes=1):
        output_of(laptop.ray_job("stop", "--no-wait", "first"))
    assert "Saved step" in output_of(first)
    with deployment.api.client(deployment.key) as client:
        (job,) = [job for job in client.jobs() if job.output == s3_bucket]
        assert job.status == "paused"

        (project / "notes.txt").write_text("With any new file, Ray unpacks the folder under another name.")
        log = output_of(submit("second", *options))
        print(log)
        assert f"step {STEPS}/{STEPS}  loss" in log
        assert "\x1b" not in log.partition("Running entrypoint")[2].partition(f"{s3_bucket}/model")[0]
        events = list(read_events(folder))
        assert_went_on_from_a_save(events, workers=[1, 1])
        assert all(path.startswith(s3_bucket) for path in folder.read_spec().paths().values())
        assert b"{# ours #}" in (folder.model / "chat_template.jinja").read_bytes()
        assert [(job.id, job.status) for job in client.jobs() if job.output] == [(job.id, "succeeded")]
        assert list(client.events(job.id)) == events
        assert client.summary(job.id).steps == STEPS


def test_an_inspection_has_its_teams_token_and_follows_no_link_or_redirect_out(deployment, team_key, tmp_path):
    spec = json.loads(mixed_spec(tmp_path, MODEL).read_text())
    deployment.allowed.mkdir()
    (deployment.allowed / "rows.jsonl").symlink_to(tmp_path / "client.jsonl")
    outside = {"linked": deployment.allowed, "moved": f"{deployment.hub.environment['HF_ENDPOINT']}/open/rows.jsonl"}
    with deployment.api.client(team_key) as client:
        spec["sources"] = [{"name": "client", "path": client.upload(tmp_path / "client.jsonl").id}]
        spec["sources"] += [{"name": name, "path": str(path)} for name, path in outside.items()]
        result = client.inspect(parse_spec(spec), upload=False).result
    assert sum("may not read" in problem["message"] for problem in result["problems"]) == 2, result["problems"]
    assert result["sources"][0]["rows_read"] >= 40
    assert set(deployment.hub.tokens) == {TEAM_TOKEN}  # To follow the redirect would have added a request without.


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_teams_job_on_its_private_model_survives_an_upgrade_and_dpo_goes_on_from_it(
    deployment, team_key, stack, tmp_path
):
    chats = [{"question": f"What is {n} + 2?", "answer": f"It is {n + 2}."} for n in range(70, 75)]
    held_out = {"sources[0].holdout": None, "sources[0].eval_path": str(write_rows(tmp_path / "held.jsonl", chats))}
    spec = load_spec(mixed_spec(tmp_path, MODEL, **SETTINGS, compute={"workers": [1, 2]})).changed(held_out)
    deployment.cluster.leave_actor_on_head()
    with deployment.api.client(team_key) as client:
        job = client.submit(spec)
        child = submit_dpo(f"{deployment.api.url}/v1", team_key, job, tmp_path)
        folder, old = RunFolder(deployment.storage / "jobs" / job.id / "run"), deployment.cluster

        def going():
            now = client.job(job.id)
            assert now.status != "failed", f"{now.reason}\n{client.logs(job.id)}"
            return now

        with deployment.held_in_training(folder, going, nodes=2):
            hook = subprocess.Popen(deployment.pre_stop, env={**os.environ, **old.node_env, **old.env})
            stack.callback(hook.kill)
        assert hook.wait(300) == 0
        # The old head still answers, as while another run saves, and the job must not use up its tries on it.
        wait_until(lambda: "takes no jobs" in (going().reason or ""), what="the job to wait for a new head", pause=0.5)
        pods = [node.process for node in (old.head, *old.nodes)]
        for pod in pods:
            pod.terminate()
        wait_until(lambda: all(pod.poll() is not None for pod in pods), what="the old pods to end of themselves")

    deployment.replace(stack)
    with deployment.api.client(team_key) as client:
        wait_until(lambda: going().status == "succeeded", 800, "the job", pause=1)
        assert_went_on_from_a_save(list(client.events(job.id)), workers=[2, 1])
        wait_until(lambda: client.job(child).finished_at, 800, "the next job", pause=1)
        logs = client.logs(job.id) + client.logs(child) + deployment.api.log()
        assert client.job(child).status == "succeeded", logs

        first, then = client.summary(job.id).sources["client"], client.summary(child).sources["replay"]
        assert first.eval_loss_after < first.eval_loss_before - 0.01
        assert then.eval_loss_before == pytest.approx(first.eval_loss_after, abs=1e-4)
        pairs = next(event for event in client.events(child) if event.type == "step").sources["training"]
        assert pairs.loss == pytest.approx(math.log(2), abs=1e-4)  # Its reference is the first job's result.
        assert "preference_accuracy" in pairs.metrics
        assert (client.download(job.id, tmp_path / "first") / "adapter_model.safetensors").exists()
        assert (client.download(child, tmp_path / "then") / "model.safetensors").exists()  # Its base is an adapter.
    assert set(deployment.hub.tokens) == {TEAM_TOKEN}
    assert TEAM_TOKEN not in str([logs, *((deployment.storage / n).read_bytes() for n in deployment.storage.files())])


def submit_dpo(url, key, parent, folder):
    """Through OpenAI's SDK, with the parent's rows as replay."""
    sdk, (source, _) = openai.OpenAI(base_url=url, api_key=key), parent.spec["sources"]
    pairs = [
        {
            "input": {"messages": [{"role": "user", "content": f"What is {n} + 1?"}]},
            "preferred_output": [{"role": "assistant", "content": f"It is {n + 1}."}],
            "non_preferred_output": [{"role": "assistant", "content": f"It is {n + 5}."}],
        }
        for n in range(12)
    ]
    return sdk.fine_tuning.jobs.create(
        model=f"job:{parent.id}",
        training_file=sdk.files.create(file=write_rows(folder / "pairs.jsonl", pairs), purpose="fine-tune").id,
        method={"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.2, "n_epochs": 1, "batch_size": 4}}},
        extra_body={
            "replay": source["path"],
            "settings": {"sources.replay.eval_path": source["eval_path"], "compute.precision": "fp32"},
        },
    ).id
