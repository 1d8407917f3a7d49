"""Internal: the client's methods, one for each thing that the API does."""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx2
import tenacity

from mixtune.client import downloads
from mixtune.client.connection import ApiError, ServiceConnection, ServiceError
from mixtune.client.local_files import local_paths, open_upload
from mixtune.client.objects import (
    AT_REST,
    Checkpoint,
    Cluster,
    File,
    Inspection,
    Job,
    JobKind,
    JobStatus,
    Metrics,
    Page,
    PendingExport,
    Push,
    Secret,
)
from mixtune.client.tables import is_table, saved, with_saved_tables
from mixtune.client.team_objects import Limits, Sweep, Usage, Webhook
from mixtune.errors import RunError, UserError
from mixtune.runs.evaluation import AnsweredRow, EvaluationResult
from mixtune.runs.events import EVENT, Event
from mixtune.runs.summary import Pushed, Summary
from mixtune.runs.team_secrets import SecretName
from mixtune.spec import EvaluationSpec, HubSpec, JobSpec, load_spec, parse_evaluation, parse_spec
from mixtune.spec.export import Quantize

DEFAULT_URL = "http://127.0.0.1:8000"
_POLL_SECONDS = 1.0
_EXPORT_POLL_SECONDS = 5
_RECONNECT_SECONDS = 900
# For each silence, and not for the whole: the service itself waits out five minutes of a bucket's outage.
_WITH_STORAGE = httpx2.Timeout(600, connect=10)

SpecOrPath = JobSpec | Mapping[str, Any] | str | os.PathLike[str]


class Client:
    """A mixtune service. `url` and `api_key` default to `MIXTUNE_URL` and `MIXTUNE_API_KEY`."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        url = url or os.environ.get("MIXTUNE_URL") or DEFAULT_URL
        self._connection = ServiceConnection(url.strip(), (api_key or os.environ.get("MIXTUNE_API_KEY", "")).strip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def upload(self, path: str | os.PathLike[str] | Any) -> File:
        """Uploads a file, a folder, the files of a glob, a `Dataset` or a `DataFrame`."""
        if is_table(path):
            with tempfile.TemporaryDirectory(prefix="mixtune-") as folder:
                return self.upload(saved(path, Path(folder, "table")))
        with open_upload(os.fspath(path)) as named_content:
            response = self._connection.request("POST", "/files", files={"file": named_content}, timeout=_WITH_STORAGE)
        return File.model_validate_json(response.content)

    def files(self) -> Iterator[File]:
        """Newest first."""
        return map(File.model_validate, self._items("/files", "id"))

    def file(self, file_id: str) -> File:
        return File.model_validate(self._get(_path("files", file_id)))

    def file_content(self, file_id: str) -> Iterator[bytes]:
        with self._connection.stream("GET", _path("files", file_id, "content")) as response:
            yield from response.iter_bytes()

    def delete_file(self, file_id: str) -> None:
        self._connection.request("DELETE", _path("files", file_id), timeout=_WITH_STORAGE)

    def submit(self, spec: SpecOrPath, *, upload: bool = True) -> Job:
        """Creates a job. Paths that exist on this machine are uploaded, unless `upload` is false.

        In a spec given as a mapping, a source or its `path` may be a `Dataset` or a `DataFrame`.
        A spec with a `sweep` makes a job for each run. The first is returned, and its `sweep` is the group's id.
        """
        return self._create("/jobs", spec, upload)

    def evaluate(self, spec: EvaluationSpec | Mapping[str, Any], *, upload: bool = True) -> Job:
        """Creates a job that scores models, such as `{"models": ["job:ID", "org/model"], "data": "test.csv"}`."""
        return self._create(
            "/evaluations", spec if isinstance(spec, EvaluationSpec) else parse_evaluation(spec), upload
        )

    def evaluation_result(self, job_id: str) -> EvaluationResult:
        """Of an evaluation that has succeeded. `follow` waits for that."""
        return EvaluationResult.model_validate(self._get(_path("evaluations", job_id, "result")))

    def evaluation_predictions(self, job_id: str) -> Iterator[AnsweredRow]:
        with self._connection.stream("GET", _path("evaluations", job_id, "predictions")) as response:
            yield from map(AnsweredRow.model_validate_json, response.read().splitlines())

    def chat(self, model: str, messages: Sequence[Mapping[str, Any]], **settings: Any) -> Iterator[str]:
        """The answer of a model such as `job:ID`, in pieces as it is made. `settings` are OpenAI's."""
        body = {**settings, "model": model, "messages": messages, "stream": True}
        with self._connection.stream("POST", "/chat/completions", json=body, timeout=_WITH_STORAGE) as response:
            for line in response.iter_lines():
                chunk = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
                if "error" in chunk:
                    raise ServiceError(chunk["error"]["message"])
                yield from (choice["delta"].get("content", "") for choice in chunk.get("choices", ()))

    def _create(self, path: str, spec: SpecOrPath | EvaluationSpec, upload: bool) -> Job:
        send = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServiceError),
            wait=tenacity.wait_exponential(0.25),
            stop=tenacity.stop_after_attempt(4),
            reraise=True,
        )
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        return Job.model_validate(
            self._with_uploads(spec, upload, lambda body: send(self._post, path, json=body, headers=headers))
        )

    def job(self, job_id: str) -> Job:
        return Job.model_validate(self._get(_path("jobs", job_id)))

    def jobs(self, status: JobStatus | None = None, kind: JobKind | None = "training") -> Iterator[Job]:
        """Newest first. With `kind=None`, evaluations too."""
        return map(Job.model_validate, self._items("/jobs", "id", status=status, kind=kind or "all"))

    def pause(self, job_id: str) -> Job:
        return Job.model_validate(self._post(_path("jobs", job_id, "pause")))

    def resume(self, job_id: str, changes: Mapping[str, Any] | None = None) -> Job:
        """`changes` is part of a spec, such as `{"compute": {"workers": 4}}` or `{"train": {"epochs": 3}}`."""
        return Job.model_validate(self._post(_path("jobs", job_id, "resume"), json=dict(changes or {})))

    def cancel(self, job_id: str) -> Job:
        return Job.model_validate(self._post(_path("jobs", job_id, "cancel")))

    def delete_job(self, job_id: str) -> None:
        self._connection.request("DELETE", _path("jobs", job_id), timeout=_WITH_STORAGE)

    def events(self, job_id: str, after: int = 0) -> Iterator[Event]:
        """The events so far."""
        return map(EVENT.validate_python, self._items(_path("jobs", job_id, "events"), "seq", after=after))

    def follow(self, job_id: str, after: int = 0, on_wait: Callable[[str], None] | None = None) -> Iterator[Event]:
        """Every event once, live, until the job has ended or is paused. Outlasts restarts of the service.

        `on_wait` is told why nothing arrives: the job is queued, or the service is away. Raises `ServiceError` when the
        service has been away for 15 minutes.
        """
        self.job(job_id)  # A service that is not there at the start is more likely a wrong URL than a restart.
        told, away_since, has_spoken = None, None, False
        while True:
            try:
                job, away_since = self.job(job_id), None
                has_spoken = has_spoken and job.status != "queued"
                if job.status != "queued":
                    # Until its first step, the job's own reason may be all that there is to tell.
                    read = self._stream_events if job.status == "running" else self.events
                    for event in read(job_id, after):
                        after, has_spoken = event.seq, True
                        yield event
                if job.status in AT_REST:
                    return
                waiting = None if has_spoken else job.reason
            except ServiceError as error:
                away_since = away_since or time.monotonic()
                if time.monotonic() > away_since + _RECONNECT_SECONDS:
                    gave_up = f"Gave up after {_RECONNECT_SECONDS // 60} minutes; job {job_id} may still be going."
                    raise ServiceError(f"{gave_up} {error}") from None
                waiting = "The service does not answer. Reconnecting."
            if on_wait and waiting and waiting != told:
                on_wait(waiting)
            told = waiting
            time.sleep(_POLL_SECONDS)

    def checkpoints(self, job_id: str) -> list[Checkpoint]:
        return list(map(Checkpoint.model_validate, self._items(_path("jobs", job_id, "checkpoints"), "id")))

    def logs(self, job_id: str) -> str:
        return self._connection.request("GET", _path("jobs", job_id, "logs")).text

    def summary(self, job_id: str) -> Summary:
        return Summary.model_validate(self._get(_path("jobs", job_id, "summary")))

    def report(self, job_id: str) -> str:
        """`report.html` of a job that has succeeded."""
        return self._connection.request("GET", _path("jobs", job_id, "report")).text

    def metrics(self, job_id: str, points: int | None = None) -> Metrics:
        return Metrics.model_validate(self._get(_path("jobs", job_id, "metrics"), points=points))

    def download(
        self,
        job_id: str,
        folder: str | os.PathLike[str],
        *,
        merged: bool = False,
        step: int | None = None,
        gguf: Quantize | None = None,
        on_wait: Callable[[str], None] | None = None,
    ) -> Path:
        """Writes the model into `folder`, which must be new or empty. A download that breaks off leaves nothing.

        With `gguf`, it is a file of that type for llama.cpp and Ollama. `on_wait` is told why the download has not
        begun: the service is still exporting the model.
        """
        target, told = Path(folder).resolve(), None
        downloads.require_free(target)
        path = _path("jobs", job_id, "model")
        params = {"merged": merged, "step": step, "gguf": gguf, "wait": _EXPORT_POLL_SECONDS}
        while True:
            with self._connection.stream("GET", path, params=params, timeout=_WITH_STORAGE) as response:
                if response.status_code != 202:
                    downloads.unpack(response.iter_bytes(), target)
                    return target
                waiting = PendingExport.model_validate_json(response.read()).message
            if on_wait and waiting != told:
                on_wait(told := waiting)

    def push(
        self,
        job_id: str,
        hub: HubSpec | str,
        *,
        merged: bool | None = None,
        gguf: Quantize | None = None,
        step: int | None = None,
        on_wait: Callable[[str], None] | None = None,
    ) -> Pushed:
        """Has the service put the model on the Hub, with your team's `HF_TOKEN`, and waits for that.

        `hub` may be just `OWNER/NAME`. `merged` and `gguf` follow the job's `export` unless given.
        """
        place = {"repo": hub} if isinstance(hub, str) else hub.model_dump()
        path, told = _path("jobs", job_id, "pushes"), None
        push = Push.model_validate(self._post(path, json=place | {"merged": merged, "gguf": gguf, "step": step}))
        while push.status in ("queued", "running"):
            if on_wait and push.status != told:
                on_wait("Waiting for other exports to finish." if push.status == "queued" else "Pushing the model.")
            told = push.status
            time.sleep(_POLL_SECONDS)
            push = Push.model_validate(self._get(path + _path(push.id)))
        if push.result is None:
            raise RunError(push.error)
        return push.result

    def inspect(self, spec: SpecOrPath, *, upload: bool = True, samples: int | None = None) -> Inspection:
        """Starts a dry run and waits for it."""
        created = self._with_uploads(
            spec, upload, lambda body: self._post("/inspections", json=body, params={"samples": samples})
        )
        return self._finished(created["id"])

    def dry_run(self, spec: SpecOrPath, *, upload: bool = True) -> Inspection:
        """Refuses what `submit` would, and else inspects the spec and estimates its time and cost. Keeps no upload."""

        def send(body: dict[str, Any]) -> Inspection:
            return self._finished(self._post("/jobs", json=body, params={"dry_run": True, "wait": 0})["id"])

        inspection: Inspection = self._with_uploads(spec, upload, send, keep=False)
        return inspection

    def _finished(self, inspection_id: str) -> Inspection:
        while (inspection := self.inspection(inspection_id)).status in ("queued", "running"):
            time.sleep(_POLL_SECONDS)
        return inspection

    def inspection(self, inspection_id: str) -> Inspection:
        return Inspection.model_validate(self._get(_path("inspections", inspection_id)))

    def cluster(self) -> Cluster:
        return Cluster.model_validate(self._get("/cluster"))

    def secrets(self) -> list[Secret]:
        """Every secret that a team can have, and whose value your team's jobs get. No value is ever returned."""
        return list(map(Secret.model_validate, self._items("/secrets", "name")))

    def set_secret(self, name: SecretName, value: str) -> Secret:
        """A job has it from its next start."""
        response = self._connection.request("PUT", _path("secrets", name), json={"value": value})
        return Secret.model_validate_json(response.content)

    def delete_secret(self, name: SecretName) -> None:
        self._connection.request("DELETE", _path("secrets", name))

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep.model_validate(self._get(_path("sweeps", sweep_id)))

    def cancel_sweep(self, sweep_id: str) -> Sweep:
        """Cancels the runs that have not ended."""
        return Sweep.model_validate(self._post(_path("sweeps", sweep_id, "cancel")))

    def usage(self, month: str | None = None, limit: int | None = None) -> Usage:
        """Of your team, or with an admin key of all. `month` is like `2026-12`, and `limit` bounds the jobs."""
        return Usage.model_validate(self._get("/usage", month=month, limit=limit))

    def limits(self) -> list[Limits]:
        """Those that apply to your team, or with an admin key all as they were set."""
        return list(map(Limits.model_validate, self._items("/limits", "team")))

    def set_limits(self, team: str, **limits: float | str | None) -> Limits:
        """Needs an admin key. Takes the fields of `Limits`; `None` removes one, and those left out stay."""
        response = self._connection.request("PATCH", _path("limits", team), json=limits)
        return Limits.model_validate_json(response.content)

    def webhooks(self) -> list[Webhook]:
        return list(map(Webhook.model_validate, self._items("/webhooks", "id")))

    def add_webhook(self, url: str) -> Webhook:
        """The result has the signing secret, for the only time."""
        return Webhook.model_validate(self._post("/webhooks", json={"url": url}))

    def delete_webhook(self, webhook_id: str) -> None:
        self._connection.request("DELETE", _path("webhooks", webhook_id))

    def _with_uploads(
        self, spec: SpecOrPath | EvaluationSpec, upload: bool, send: Callable[[dict[str, Any]], Any], keep: bool = True
    ) -> Any:
        if isinstance(spec, Mapping):
            with tempfile.TemporaryDirectory(prefix="mixtune-") as folder:
                settings = with_saved_tables(spec, Path(folder))
                if not upload and os.listdir(folder):
                    raise UserError("A Dataset or a DataFrame has to be uploaded. Remove upload=False.")
                return self._with_uploads(parse_spec(settings), upload, send, keep)
        spec = spec if isinstance(spec, JobSpec | EvaluationSpec) else load_spec(spec)
        local = local_paths(spec) if upload else {}
        ids: dict[str, str] = {}
        try:
            for path in dict.fromkeys(local.values()):
                ids[path] = self.upload(path).id
            return send(spec.changed({key: ids[path] for key, path in local.items()}).given())
        except UserError as error:
            keep = False
            path = spec.paths().get(error.param or "", "")
            if upload and os.path.isabs(path) and not os.path.exists(path):
                raise UserError(f"{error.param}: there is no file at {path}.", error.param) from None
            raise
        finally:
            for file_id in () if keep else ids.values():
                with suppress(ApiError):
                    self.delete_file(file_id)

    def _stream_events(self, job_id: str, after: int) -> Iterator[Event]:
        path, headers = _path("jobs", job_id, "events"), {"Accept": "text/event-stream"}
        with self._connection.stream("GET", path, params={"after": after}, headers=headers) as response:
            messages = httpx2.EventSource(response, max_event_size=None)
            yield from (EVENT.validate_json(message.data) for message in messages if message.data)

    def _items(self, path: str, cursor: str, **params: Any) -> Iterator[dict[str, Any]]:
        """Stays a page ahead, so the caller may delete what it is given: a page is found by the item before it."""
        held: list[dict[str, Any]] = []
        while True:
            page = Page[dict[str, Any]].model_validate(self._get(path, limit=100, **params))
            yield from held
            held = page.data
            if not page.has_more:
                yield from held
                return
            params["after"] = held[-1][cursor]

    def _get(self, path: str, **params: Any) -> Any:
        return self._connection.request("GET", path, params=params).json()

    def _post(self, path: str, **options: Any) -> Any:
        return self._connection.request("POST", path, **options).json()


def _path(*parts: str) -> str:
    if not all(part.strip(".") for part in parts):
        raise UserError("An id is missing.")
    return "".join(f"/{quote(part, safe='')}" for part in parts)
