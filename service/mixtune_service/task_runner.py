"""Inspections, exports and pushes. They need tokenizers or torch, so each is a `mixtune` command in another process."""

import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixtune.errors import RunError, UserError
from mixtune.runs.checkpoints import checkpoint_steps
from mixtune.runs.confinement import Confinement
from mixtune.runs.storage import Location
from mixtune.spec import HubSpec, JobSpec
from mixtune.spec.export import Quantize
from mixtune.spec.job import stored_spec
from mixtune_service.inputs import confinement, located
from mixtune_service.reasons import cause_in, one_line
from mixtune_service.settings import without_secrets
from mixtune_service.store.records import JobRecord, TaskRecord, new_id
from mixtune_service.store.store import Store
from mixtune_service.store.tasks import LEASE_SECONDS
from mixtune_service.team_access import grant

log = logging.getLogger(__name__)

KINDS = ("inspection", "export", "estimate")
_MAX_TRIES = 3
_MAX_SECONDS = {"inspection": 1800, "export": 6 * 3600, "estimate": 1800}


class _Abandoned(Exception):
    """The service is stopping, or the task is no longer this replica's."""


def inspection_task(spec: JobSpec, samples: int, needed_ids: Iterable[str], team: str) -> TaskRecord:
    arguments = {"spec": spec.given(), "samples": samples, "needs": list(needed_ids)}
    return TaskRecord(new_id("inspection"), team, "inspection", arguments)


def export_task(job: JobRecord, step: int, merged: bool, gguf: Quantize | None = None) -> TaskRecord:
    """The id says what is exported, so everyone who asks for the same shares one export."""
    task_id = f"{job.submission_id}-step-{step}{f'-{gguf}' if gguf else '-merged' * merged}"
    return TaskRecord(task_id, job.team, "export", {"job": job.id, "step": step, "merged": merged, "gguf": gguf})


def push_task(job: JobRecord, step: int, hub: HubSpec, merged: bool | None, gguf: Quantize | None) -> TaskRecord:
    """Each is a task of its own: the repository may have changed since the last."""
    flags = ["--public"] * hub.public + ["--with-system-prompt"] * hub.with_system_prompt
    flags += {None: [], True: ["--merge"], False: ["--no-merge"]}[merged] + (["--gguf", gguf] if gguf else [])
    arguments = {"job": job.id, "step": step, "repo": hub.repo, "flags": flags}
    return TaskRecord(new_id(f"{job.id}-push"), job.team, "export", arguments)


class TaskRunner:
    def __init__(self, store: Store, stopping: threading.Event) -> None:
        self._store = store
        self._stopping = stopping

    def run_waiting(self, kind: str) -> None:
        while not self._stopping.is_set() and (task := self._store.tasks.lease(kind, time.time())):
            try:
                if task.tries > _MAX_TRIES:
                    raise RunError(f"It was interrupted {_MAX_TRIES} times.")
                result = self._export(task) if task.kind == "export" else self._inspect(task)
                task = replace(task, status="succeeded", result=result)
            except (UserError, RunError, OSError) as error:
                task = replace(task, status="failed", error=one_line(str(error)))
            except _Abandoned:
                task = replace(task, status="queued", leased_until=0)
            if task.status != "queued":  # Its job's disk is measured until a while after this.
                task = replace(task, leased_until=time.time())
            self._store.tasks.save(task)
            log.info("task=%s status=%s %s", task.id, task.status, task.error or "")

    def _inspect(self, task: TaskRecord) -> dict[str, Any]:
        spec = located(stored_spec(task.arguments["spec"]), self._store)
        with tempfile.TemporaryDirectory(prefix="mixtune-inspection-") as folder:
            spec_file = Path(folder) / "spec.json"
            spec_file.write_text(json.dumps(spec.given()))
            arguments = ["inspect", str(spec_file), "--json", "--samples", str(task.arguments["samples"])]
            done = self._run(task, arguments, confinement(task.arguments["needs"], self._store))
        if done.returncode not in (0, 2) or not done.stdout.startswith("{"):
            raise RunError(_cause(done))
        return dict(json.loads(done.stdout))

    def _export(self, task: TaskRecord) -> dict[str, Any]:
        if not (job := self._store.jobs.find(task.arguments["job"])):
            raise RunError("The job has been deleted.")
        run, asked = self._store.places.run(job), task.arguments
        allowed = confinement(self._store.jobs.needed_ids(job), self._store, own=run.location)

        def command(name: str, *arguments: str) -> str:
            done = self._run(task, [name, str(run), "--step", str(asked["step"]), *arguments], allowed)
            if done.returncode:
                raise RunError(_cause(done))
            return done.stdout

        if "repo" in asked:
            return dict(json.loads(command("push", asked["repo"], "--json", *asked["flags"])))
        self._remove_outdated_exports(job)
        # A folder of its own for each try: the process of a service that was killed may still be writing.
        output = self._store.places.exports(job) / secrets.token_hex(8)
        flags = ["--quantize", asked["gguf"]] if asked.get("gguf") else ["--merge"] * asked["merged"]
        try:
            command("export", "--output", str(output), *flags)
        except (RunError, _Abandoned):
            output.delete()
            raise
        return {"folder": output.name}

    def _remove_outdated_exports(self, job: JobRecord) -> None:
        """Nobody can ask for a step whose checkpoint is gone, and the playground exports each new one."""
        kept = checkpoint_steps(self._store.places.run(job))
        for task in self._store.tasks.finished_exports(job.id):
            if task.result and task.arguments["step"] not in kept:
                (self._store.places.exports(job) / task.result["folder"]).delete()
                self._store.tasks.remove(task.id)

    def _run(
        self, task: TaskRecord, arguments: Sequence[str], allowed: Confinement
    ) -> subprocess.CompletedProcess[str]:
        with (
            tempfile.TemporaryDirectory(prefix="mixtune-task-") as folder,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "mixtune", *arguments],
                env={
                    **without_secrets(os.environ),
                    "TMPDIR": folder,  # So that an export that is killed leaves no copy of the weights.
                    **allowed.as_environment(),
                    **grant(task.team, Location(folder) / "secrets", self._store),
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            ) as process,
        ):
            try:
                output, errors = self._wait(task, process)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def _wait(self, task: TaskRecord, process: subprocess.Popen[str]) -> tuple[str, str]:
        started = renewed = time.monotonic()
        while not self._stopping.is_set():
            try:
                return process.communicate(timeout=0.5)
            except subprocess.TimeoutExpired:
                now = time.monotonic()
            if now > started + _MAX_SECONDS[task.kind]:
                raise RunError(
                    f"The {task.kind} was ended after {_MAX_SECONDS[task.kind] // 60} minutes. A download from the Hub "
                    "or the storage may hang, or the service's machine be too small for this model."
                )
            if now > renewed + LEASE_SECONDS / 6:
                renewed = now
                if not self._store.tasks.renew(task):
                    break
        raise _Abandoned


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode < 0:
        return f"It was ended by signal {-done.returncode}; the service's machine may be short of memory."
    return cause_in(done.stderr)
