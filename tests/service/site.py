"""The service in the test's own process, on a stand-in for Ray. The test plays the driver, and reconciles."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from starlette.testclient import TestClient

from mixtune.runs.checkpoints import Manifest, write_manifest
from mixtune.runs.event_log import EventLog
from mixtune.runs.events import CheckpointEvent, SourceStep, StatusEvent, StepEvent
from mixtune.runs.summary import Summary
from mixtune.spec import parse_spec
from mixtune_service import actions, server
from mixtune_service.api.app import create_app
from mixtune_service.api.context import Service
from mixtune_service.scheduler.cluster import Capacity, ClusterUnavailable, RayJob
from mixtune_service.scheduler.reconciler import Reconciler
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.records import Caller
from mixtune_service.store.store import open_store
from tests.support.programs import wait_until

CALLER = Caller("default")
SOURCES = [{"name": "client", "path": "hf://datasets/tests/rows"}]


def spec(**settings):
    return {"model": "tests/model", "sources": SOURCES, **settings}


def step(number, *, loss=1.0, of=10):
    source = SourceStep(examples=1, tokens=20, loss_tokens=10, loss=loss, weight=1)
    fixed = {"grad_norm": 1, "learning_rate": 1e-4, "seconds": 1, "tokens": 20, "loss_tokens": 10, "batch_digest": "d"}
    return StepEvent(
        step=number, loss=loss, sources={"client": source}, progress=number / of, eta_seconds=of - number, **fixed
    )


def numbered(events, first=1):
    return [event.model_copy(update={"seq": seq}) for seq, event in enumerate(events, first)]


class FakeRay:
    def __init__(self, cpus=2):
        self.room = Capacity([{"CPU": cpus}])
        self.jobs = {}
        self.output = {}
        self.started = []
        self.stopped = set()
        self.is_away = False

    def submit(self, submission):
        self.ping()
        if submission.id not in self.jobs:
            self.jobs[submission.id] = RayJob("RUNNING")
            self.started.append(submission)

    def job(self, submission_id):
        self.ping()
        return self.jobs.get(submission_id)

    def stop(self, submission_id):
        self.ping()
        self.stopped.add(submission_id)

    def logs(self, submission_id):
        self.ping()
        return self.output.get(submission_id)

    def capacity(self, *, fresh=False):
        self.ping()
        return self.room

    def ping(self):
        if self.is_away:
            raise ClusterUnavailable("Ray does not answer (timed out).")

    def replace_head(self):
        self.jobs.clear()
        self.output.clear()


class Site:
    def __init__(self, home, **settings):
        self.store = open_store(ServiceSettings(home=home, **settings))
        self.ray = FakeRay()
        self.now = 1e9
        self.restart()

    def restart(self):
        """A new reconciler, which knows only what is stored."""
        self.reconciler = Reconciler(self.store, self.ray, "http://127.0.0.1:1", lambda: self.now)

    def reconcile(self, seconds_later=1):
        self.now += seconds_later
        self.reconciler.reconcile()

    @cached_property
    def service(self):
        return Service(self.store, self.ray, self.reconciler)

    @cached_property
    def app(self):
        return create_app(self.service)

    def http(self, peer="127.0.0.1"):
        return TestClient(self.app, base_url="http://127.0.0.1", client=(peer, 50000))

    @contextmanager
    def listening(self, port=0):
        """Serves real HTTP on loopback, and gives the URL."""
        service = replace(self.service, stopping=threading.Event())
        with server._listen("127.0.0.1", port, open_to_all=True) as listener:
            uvicorn = server._Server(service)
            thread = threading.Thread(target=uvicorn.run, args=([listener],))
            thread.start()
            wait_until(lambda: uvicorn.started, what="the server")
            try:
                yield server._url(listener)
            finally:
                uvicorn.handle_exit(15, None)
                thread.join()

    def key(self, team, **options):
        return {"Authorization": f"Bearer {self.store.keys.create(team, **options)[1]}"}

    def submit(self, **settings):
        return actions.submit(parse_spec(spec(**settings)), CALLER, self.store, None).id

    def start(self, **settings):
        job_id = self.submit(**settings)
        self.reconcile()
        assert self.job(job_id).status == "starting"
        return job_id

    def job(self, job_id):
        return self.store.jobs.find(job_id)

    def run(self, job_id):
        return self.store.places.run(self.job(job_id))

    def token(self, job_id):
        token = (self.store.places.launch_folder(self.job(job_id)) / "token").read_bytes().decode()
        return {"Authorization": f"Bearer {token}"}

    def write(self, job_id, *events):
        """Stores events in the run folder, as a driver does, and reports none of them."""
        log = EventLog(self.run(job_id))
        written = [log.append(event) for event in events]
        log.flush()
        return written

    def save(self, job_id, at, **eval_losses):
        write_manifest(self.run(job_id), Manifest(step=at, files={}, parameters={}, eval_losses=eval_losses))
        self.write(job_id, CheckpointEvent(step=at, path=f"checkpoints/step-{at}"))

    def end(self, job_id, status, exit_code=None, output="", then_reconcile=True):
        submission_id = self.job(job_id).submission_id
        self.ray.jobs[submission_id] = RayJob(status, exit_code)
        self.ray.output[submission_id] = output
        if then_reconcile:
            self.reconcile()

    def succeed(self, job_id):
        run = self.run(job_id)
        (run.model / "adapter_config.json").write_bytes(b"{}")
        (run.model / "extra" / "weights.bin").write_bytes(bytes(range(256)) * 7)
        run.write_summary(Summary(status="succeeded", stop_reason="steps", steps=10, selected_step=10, tokens=200))
        self.write(job_id, StatusEvent(status="succeeded"))
        self.end(job_id, "SUCCEEDED", 0, "the log\n")
