"""What becomes of a job when its attempt is over. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mixtune.client.objects import JobStatus
from mixtune.runs.events import CheckpointEvent, Event, StatusEvent
from mixtune_service.actions import JUST_QUEUED
from mixtune_service.reasons import cause_in, one_line
from mixtune_service.scheduler.cluster import RayJob
from mixtune_service.store.records import FINISHED, JobRecord

MAX_CRASHES = 3
STALL_MINUTES = 15


@dataclass(frozen=True)
class Ending:
    """What is known about how an attempt ended."""

    ray_job: RayJob | None
    """None when Ray no longer knows it: its head was replaced."""
    events: Sequence[Event] = ()
    """The attempt's status and checkpoint events."""
    log: str = ""

    @property
    def last_status(self) -> StatusEvent | None:
        return next((event for event in reversed(self.events) if isinstance(event, StatusEvent)), None)

    @property
    def blames_user(self) -> bool:
        said = self.last_status
        return bool((said and said.user_error) or (self.ray_job and self.ray_job.exit_code == 2))

    @property
    def saved(self) -> bool:
        return any(isinstance(event, CheckpointEvent) for event in self.events)


def settled(job: JobRecord, ending: Ending, now: float) -> JobRecord:
    crashes = 0 if ending.saved else job.crashes
    if not (decided := _decided(job, ending)):
        crashes += 1
        decided = _after_crash(job, crashes, ending)
    status, reason = decided
    return replace(
        job,
        status=status,
        reason=reason and one_line(reason),
        user_error=status == "failed" and ending.blames_user,
        desired_state="pause" if status == "paused" else "cancel" if status == "cancelled" else "run",
        stop_requested=False,
        stalled=False,
        over_limit=job.over_limit if status == "paused" else None,
        token_hash=None,
        crashes=crashes,
        progress=1.0 if status == "succeeded" else job.progress,
        eta_seconds=None,
        finished_at=now if status in FINISHED else None,
    )


def _decided(job: JobRecord, ending: Ending) -> tuple[JobStatus, str | None] | None:
    """None when nobody meant the attempt to end."""
    ray_job, said = ending.ray_job, ending.last_status
    if job.desired_state == "cancel":
        return "cancelled", None
    if (said and said.status == "succeeded") or (ray_job and ray_job.status == "SUCCEEDED"):
        # A resume that came while it was stopping may have made the run longer.
        if job.stop_requested and job.desired_state == "run":
            return "queued", JUST_QUEUED
        return "succeeded", said.reason if said and said.status == "succeeded" else None
    # A driver whose cluster goes away beneath it reports a failure that the next cluster will not have.
    if said and said.status == "failed" and (said.user_error or ray_job):
        return "failed", said.reason or cause_in(ending.log)
    if job.stop_requested:
        return (
            ("paused", job.over_limit or job.fell_behind) if job.desired_state == "pause" else ("queued", JUST_QUEUED)
        )
    if job.stalled:
        return None
    if ray_job and ending.blames_user:
        return "failed", cause_in(ending.log or ray_job.message)
    if ray_job and ray_job.status == "STOPPED":
        return "paused", "Its Ray job was stopped from outside the service."
    return None


def _after_crash(job: JobRecord, crashes: int, ending: Ending) -> tuple[JobStatus, str]:
    ray_job = ending.ray_job
    if job.stalled:
        when = "before its first event" if job.last_seq < job.attempt_first_seq else f"at step {job.step}"
        cause = (
            f"its driver gave no sign of life for {STALL_MINUTES} minutes, {when}. Ray's head may be short of memory, "
            "or the storage may hang there"
        )
    elif ray_job is None:
        cause = "the Ray cluster lost it"
    elif ray_job.exit_code is None:
        cause = f"Ray gave it up ({cause_in(ray_job.message)})"
    elif ray_job.exit_code < 0 or ray_job.exit_code > 128:
        cause = f"its driver was ended by signal {abs(ray_job.exit_code) % 128}"
    else:
        cause = f"its driver crashed ({cause_in(ending.log or ray_job.message)})"
    if crashes > MAX_CRASHES:
        return "failed", f"It died {crashes} times in a row without saving anything new; the last time, {cause}."
    again = "Going on from its last checkpoint" if job.kind == "training" else "Starting again"
    return "queued", f"{again}, because {cause}."
