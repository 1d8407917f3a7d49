"""Internal: shows a run among the service's jobs, although someone else started it.

The service never reads such a run's folder, so the run sends all that the service lacks, and says that it is alive.
Training never waits for this, and never fails because of it.
"""

import itertools
import os
import signal
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from mixtune.client.connection import ServiceConnection, ServiceError
from mixtune.client.objects import ApiObject
from mixtune.client.reporter import ReportThread
from mixtune.errors import UserError
from mixtune.runs.event_log import read_events
from mixtune.runs.events import Event, StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import JobSpec

_HEARTBEAT_SECONDS = 10.0
_FAREWELL_SECONDS = 10.0
_BATCH = 100


class RunReport(BaseModel):
    output: Annotated[str, Field(min_length=1, max_length=2000)]
    began_at: float
    spec: dict[str, Any]
    events: list[Event] = []
    summary: Summary | None = None


class RunReceipt(ApiObject):
    job_id: str
    last_seq: int
    """The service has every event up to this one."""
    stop: bool
    """Someone has paused or cancelled the job: the run should save and end."""


def is_ending(event: Event) -> bool:
    return isinstance(event, StatusEvent) and event.status in ("succeeded", "failed", "stopped")


def connect(url: str, key_file: str | None, say: Callable[[str], None]) -> ServiceConnection:
    """Refuses a wrong key at once. A service that is away is tried again later."""
    try:
        key = Location(key_file).read_bytes().decode("utf-8-sig") if key_file else os.environ.get("MIXTUNE_API_KEY", "")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read --key-file {key_file}: {getattr(error, 'strerror', None) or error}.") from None
    connection = ServiceConnection(url, key.strip())
    try:
        connection.request("GET", "/jobs", params={"limit": 1}, timeout=10)
    except ServiceError:
        say(f"Warning: The service at {url} does not answer. Training goes on, and reports once it does.")
    except UserError as error:
        raise UserError(
            f"--service: {error} A run takes its key from --key-file, or the cluster's MIXTUNE_API_KEY."
        ) from None
    return connection


class OutsideReporter:
    """Says nothing before the first `send`: until then the folder may be another driver's."""

    def __init__(
        self, connection: ServiceConnection, spec: JobSpec, folder: RunFolder, say: Callable[[str], None]
    ) -> None:
        self._connection = connection
        self._spec = spec.given()
        self._folder = folder
        self._say = say
        self._began_at: float | None = None
        self._receipt: RunReceipt | None = None
        self._newest: Sequence[Event] = ()
        self._failing = False
        self._thread = ReportThread(self._try_report, _HEARTBEAT_SECONDS, connection.close)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.close(_FAREWELL_SECONDS)

    def send(self, events: Sequence[Event]) -> None:
        self._newest = events
        self._thread.wake()

    def _try_report(self) -> None:
        try:
            if self._newest:
                self._report()
            self._failing = False
        except (UserError, ServiceError, OSError, ValueError) as error:
            if not self._failing:
                self._say(f"Warning: The service did not take this run's report, and training goes on. {error}")
            self._failing = True

    def _report(self) -> None:
        newest = self._newest
        known = (self._receipt or self._post([])).last_seq
        follows = newest[0].seq <= known + 1
        missing = (event for event in newest if event.seq > known) if follows else read_events(self._folder, known)
        self._post(list(itertools.islice(missing, _BATCH)))
        while batch := list(itertools.islice(missing, _BATCH)):
            self._post(batch)

    def _post(self, events: list[Event]) -> RunReceipt:
        self._began_at = self._began_at or next(read_events(self._folder)).time
        summary = self._folder.read_summary() if events and is_ending(events[-1]) else None
        report = RunReport(
            output=str(self._folder), began_at=self._began_at, spec=self._spec, events=events, summary=summary
        )
        answer = self._connection.request("POST", "/runs", json=report.model_dump(mode="json"), timeout=10)
        before, receipt = self._receipt, RunReceipt.model_validate_json(answer.content)
        if before is None or before.job_id != receipt.job_id:
            self._say(f"The service shows this run as {receipt.job_id}.")
        if receipt.stop and not (before and before.stop) and not self._thread.closing:
            self._say("The job was paused or cancelled in the service.")
            os.kill(os.getpid(), signal.SIGTERM)
        self._receipt = receipt
        return receipt
