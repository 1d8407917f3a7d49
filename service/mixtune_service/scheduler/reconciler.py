"""Compares the desired states in the database with what Ray reports, and acts.

Every action is safe to repeat, and is recorded only after it has happened: the service may die at any line.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from mixtune.errors import UserError
from mixtune_service.inputs import parent_ids
from mixtune_service.reasons import one_line
from mixtune_service.refusals import NotFound
from mixtune_service.run_events import catch_up
from mixtune_service.scheduler import queue
from mixtune_service.scheduler.cluster import ClusterBackend, ClusterUnavailable, RayJob
from mixtune_service.scheduler.launch import submission, write_launch_files
from mixtune_service.scheduler.outcome import STALL_MINUTES, Ending, settled
from mixtune_service.store.jobs import Change
from mixtune_service.store.records import ACTIVE, JobRecord
from mixtune_service.store.store import Store

log = logging.getLogger(__name__)

COPY_SECONDS = 15
_NOT_STARTED = "Ray has taken the job, and has not started its driver yet."


class Reconciler:
    def __init__(
        self, store: Store, cluster: ClusterBackend, api_url: str, clock: Callable[[], float] = time.time
    ) -> None:
        self._store = store
        self._cluster = cluster
        self._api_url = api_url
        self._clock = clock
        self._copied_at: dict[str, float] = {}
        self._last_sign: dict[str, tuple[object, float]] = {}
        self._complained_at: dict[str, float] = {}
        self.last_pass = 0.0

    def reconcile(self, *, admit: bool = True) -> None:
        with self._store.database.reconciler_turn() as ours:
            if ours:
                self._tend_all()
                if admit:
                    self._admit()
        self.last_pass = self._clock()

    def drain(self) -> None:
        """Makes every running job save and go back to the queue. For a cluster that ends with the service."""
        reason = "Saving, because the service is shutting down."
        deadline = time.monotonic() + self._store.settings.stop_seconds + 10
        with suppress(ClusterUnavailable):
            while (active := self._store.jobs.with_status(*ACTIVE)) and time.monotonic() < deadline:
                self._cluster.ping()
                for job in active:
                    self._update(job, lambda job: replace(job, stop_requested=True, reason=reason))
                self.reconcile(admit=False)
                time.sleep(0.2)

    def _tend_all(self) -> None:
        try:
            for job in self._store.jobs.with_status(*ACTIVE):
                with self._isolated(job):
                    self._tend(job)
        except ClusterUnavailable as error:
            self._complain("ray", "%s", error)
            self._last_sign.clear()  # Silence counts only while it could have been heard.
            for job in self._store.jobs.with_status(*ACTIVE):
                if job.stop_requested or (job.submitted and job.last_seq < job.attempt_first_seq):
                    self._explain(job, f"Waiting for the cluster. {error}")

    def _tend(self, job: JobRecord) -> None:
        ray_job = self._cluster.job(job.submission_id)
        if ray_job and not job.submitted:
            self._update(job, lambda job: replace(job, submitted=True))
        if ray_job is None and not job.submitted and not job.stop_requested:
            self._submit(job)
        elif ray_job is None or ray_job.has_ended:
            self._settle(job, ray_job)
        else:
            if job.stop_requested or job.stalled:
                self._cluster.stop(job.submission_id)
            if self._clock() >= self._copied_at.setdefault(job.id, 0) + COPY_SECONDS:
                self._copied_at[job.id] = self._clock()
                self._watch_driver(catch_up(job, self._store), ray_job, self._copy_log(job))

    def _watch_driver(self, job: JobRecord, ray_job: RayJob, output: str) -> None:
        """A driver watches its own phases and workers. This is for one that is frozen itself, or never starts."""
        claim = b""
        with suppress(FileNotFoundError):
            claim = self._store.places.run(job).claim_file.read_bytes()  # A live driver keeps renewing it.
        sign = (job.attempt, job.last_seq, len(output), claim)
        seen, since = self._last_sign.get(job.id, (None, 0))
        if sign != seen:
            self._last_sign[job.id] = (sign, self._clock())
        elif self._clock() >= since + 60 * STALL_MINUTES:
            reason = f"Ending its driver, which has given no sign of life for {STALL_MINUTES} minutes."
            self._update(job, lambda job: replace(job, stalled=True, reason=reason))
        elif ray_job.status == "PENDING":
            self._explain(job, _NOT_STARTED)

    def _explain(self, job: JobRecord, reason: str) -> None:
        if job.reason != (line := one_line(reason)):
            self._update(job, lambda job: replace(job, reason=line))

    def _submit(self, job: JobRecord) -> None:
        try:
            if job.token_hash is None:
                token_hash = write_launch_files(job, self._store)
                self._update(job, lambda job: replace(job, token_hash=token_hash))
            prepared = submission(job, self._store, self._api_url)
        except (UserError, OSError) as error:
            self._store.places.launch_folder(job).delete()
            cause = f"The service could not prepare the run: {error}"
            self._update(job, lambda job: replace(self._failed(job, cause), token_hash=None))
            return
        try:
            self._cluster.submit(prepared)
        except ClusterUnavailable as error:
            self._explain(job, f"Ray has not taken the job yet. {error}")
            raise
        self._update(job, lambda job: replace(job, submitted=True))

    def _settle(self, job: JobRecord, ray_job: RayJob | None) -> None:
        # Without its spec, a submission that is still on its way to Ray can start nothing.
        self._store.places.launch_folder(job).delete()
        output = self._copy_log(job) if ray_job else ""
        told = catch_up(job, self._store)
        events = self._store.events.of_types(told, "status", "checkpoint", first_seq=job.attempt_first_seq)
        ending = Ending(ray_job, list(events), output)
        summary = self._store.places.run(job).read_summary()
        tokens = summary.tokens if summary else None
        self._update(job, lambda job: replace(settled(job, ending, self._clock()), trained_tokens=tokens))
        self._copied_at.pop(job.id, None)
        self._last_sign.pop(job.id, None)

    def _copy_log(self, job: JobRecord) -> str:
        try:
            output = self._cluster.logs(job.submission_id) or ""
        except ClusterUnavailable:
            self._cluster.ping()  # If Ray answers, the log is lost with the node that held it, and the copy must do.
            return ""
        if output:
            self._store.places.log(job, job.attempt).write_bytes(output.encode(errors="replace"))
        return output

    def _admit(self) -> None:
        if not (queued := self._store.jobs.with_status("queued")):
            return
        try:
            decisions = self._judge(queued)
        except ClusterUnavailable as error:
            self._complain("ray", "%s", error)
            decisions = [queue.Decision(job, "wait", f"Waiting for the cluster. {error}") for job in queued]
        for decision in decisions:
            with self._ray_may_be_away(), self._isolated(decision.job):
                self._carry_out(decision)

    def _judge(self, queued: list[JobRecord]) -> list[queue.Decision]:
        capacity = self._cluster.capacity()
        if any(queue.judge_size(job, capacity) for job in queued):
            capacity = self._cluster.capacity(fresh=True)
        held = [queue.judge_size(job, capacity) or self._judge_parent(job) for job in queued]
        ready = [job for job, decision in zip(queued, held, strict=True) if decision is None]
        planned = queue.plan(ready, self._store.jobs.with_status(*ACTIVE), capacity)
        if any(decision.action == "start" and decision.job.crashes for decision in planned):
            # This runs a trial job. A head that is shutting down fails every job at once, which would use up the tries.
            self._cluster.capacity(fresh=True)
        return [*filter(None, held), *planned]

    def _judge_parent(self, job: JobRecord) -> queue.Decision | None:
        parents = filter(None, map(self._store.jobs.find, parent_ids(job.spec)))
        decisions = [decision for parent in parents if (decision := queue.judge_parent(job, parent))]
        return min(decisions, key=lambda decision: decision.action != "fail", default=None)

    def _carry_out(self, decision: queue.Decision) -> None:
        job, reason, device = decision.job, one_line(decision.reason), decision.device or decision.job.device

        def decided(current: JobRecord) -> JobRecord:
            if current.spec != job.spec:
                return current
            if decision.action == "fail":
                return replace(self._failed(current, reason), user_error=decision.user_error)
            current = replace(current, reason=reason, device=device)
            return self._started(current) if decision.action == "start" else current

        if decision.action == "start":
            job = catch_up(job, self._store)  # whatever an earlier driver still wrote is not this attempt's
        if decision.action != "wait" or (job.reason, job.device) != (reason, device):
            changed = self._update(job, decided)
            if changed.status == "starting" and not changed.stop_requested:
                self._submit(changed)

    def _started(self, job: JobRecord) -> JobRecord:
        return replace(
            job,
            status="starting",
            attempt=job.attempt + 1,
            submitted=False,
            attempt_first_seq=job.last_seq + 1,
            started_at=job.started_at or self._clock(),
        )

    def _failed(self, job: JobRecord, reason: str) -> JobRecord:
        return replace(job, status="failed", reason=one_line(reason), stop_requested=False, finished_at=self._clock())

    def _update(self, seen: JobRecord, change: Change) -> JobRecord:
        """Applies `change` unless the job has moved on since it was seen: to another attempt, or out of the queue."""

        def guarded(job: JobRecord) -> JobRecord:
            in_place = job.is_active if seen.is_active else job.status == seen.status
            return change(job) if in_place and job.attempt == seen.attempt else job

        job = self._store.jobs.change(seen.id, guarded)
        if job.status != seen.status:
            log.info("job=%s attempt=%d status=%s %s", job.id, job.attempt, job.status, job.reason or "")
        return job

    @contextmanager
    def _ray_may_be_away(self) -> Iterator[None]:
        try:
            yield
        except ClusterUnavailable as error:
            self._complain("ray", "%s", error)

    @contextmanager
    def _isolated(self, job: JobRecord) -> Iterator[None]:
        """One job's trouble must not hold up the others."""
        try:
            yield
        except ClusterUnavailable as error:
            self._cluster.ping()  # ends the pass if Ray is away for all jobs
            self._complain(job.id, "job=%s will be tried again: %s", job.id, error)
        except NotFound:
            pass  # deleted meanwhile
        except Exception as error:
            self._complain(job.id, "job=%s will be tried again: %s", job.id, error, trace=True)
            cause = str(error) if isinstance(error, OSError) else "an error that is in its log"
            with suppress(NotFound):
                self._explain(job, f"The service keeps trying to go on with this job, and is held up by {cause}.")

    def _complain(self, topic: str, message: str, *arguments: object, trace: bool = False) -> None:
        if self._clock() >= self._complained_at.get(topic, 0) + 60:
            self._complained_at[topic] = self._clock()
            log.warning(message, *arguments, exc_info=trace)
