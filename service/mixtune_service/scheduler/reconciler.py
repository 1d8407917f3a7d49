"""Compares the desired states in the database with what Ray reports, and acts.

Every action is safe to repeat, and is recorded only after it has happened: the service may die at any line.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from mixtune.errors import UserError
from mixtune.runs.estimate import price_of
from mixtune_service.actions import JUST_QUEUED
from mixtune_service.inputs import parent_ids
from mixtune_service.reasons import one_line
from mixtune_service.refusals import NotFound
from mixtune_service.run_events import catch_up
from mixtune_service.scheduler import limits, queue
from mixtune_service.scheduler.cluster import Capacity, ClusterBackend, ClusterUnavailable, RayJob
from mixtune_service.scheduler.launch import submission, write_launch_files
from mixtune_service.scheduler.outcome import STALL_MINUTES, Ending, settled
from mixtune_service.scheduler.outlook import new_places
from mixtune_service.store.jobs import Change
from mixtune_service.store.records import ACTIVE, JobRecord
from mixtune_service.store.store import Store
from mixtune_service.store.usage import Accounts

log = logging.getLogger(__name__)

COPY_SECONDS = 15
_BOOK_SECONDS = 60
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
                self._hold_to_limits()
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

    def _hold_to_limits(self) -> None:
        if not self._store.usage.limits_as_set():
            return
        accounts = self._store.usage.accounts(self._clock())
        for job, reason in limits.to_pause(self._store.jobs.with_status(*ACTIVE), accounts):
            with suppress(NotFound):
                self._update(job, partial(limits.paused_for, reason))
        for job in self._store.jobs.paused_by_limits():
            if limits.may_go_on(job, accounts[job.team]):
                with suppress(NotFound):
                    self._update(job, partial(limits.queued_again, JUST_QUEUED))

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
            self._book(job)
            if self._clock() >= self._copied_at.setdefault(job.id, 0) + COPY_SECONDS:
                self._copied_at[job.id] = self._clock()
                self._watch_driver(catch_up(job, self._store), ray_job, self._copy_log(job))

    def _book(self, job: JobRecord) -> None:
        """Each minute, and when its workers change: so what has been booked was seen, even if the service then dies."""
        workers, now = job.workers, self._clock()
        if job.gpus and (workers not in (None, job.gpus) or now >= (job.gpus_since or 0) + _BOOK_SECONDS):
            self._update(job, lambda job: job.holding(workers or job.gpus, now))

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
        now, size = self._clock(), self._store.places.bytes_of(job)
        ended = (
            now if now <= (job.gpus_since or 0) + 2 * _BOOK_SECONDS else min(self._store.events.last_time(told), now)
        )
        if summary and summary.speed and job.hardware:
            self._store.speeds.put(job.id, job.hardware, summary.speed)
        self._update(
            job,
            lambda job: replace(settled(job.holding(0, ended), ending, now), trained_tokens=tokens, disk_bytes=size),
        )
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
        accounts, capacity = self._store.usage.accounts(self._clock()), Capacity([])
        try:
            capacity = self._cluster.capacity()
            if any(queue.judge_size(job, capacity) for job in queued):
                capacity = self._cluster.capacity(fresh=True)
            planned, held = self._judge(queued, capacity, accounts)
        except ClusterUnavailable as error:
            self._complain("ray", "%s", error)
            planned, held = [], [queue.Decision(job, "wait", f"Waiting for the cluster. {error}") for job in queued]
        for decision in (*held, *planned):
            with self._ray_may_be_away(), self._isolated(decision.job):
                self._carry_out(decision, capacity)
        active = self._store.jobs.with_status(*ACTIVE)
        if moved := list(new_places(planned, held, active, capacity, accounts, self._clock())):
            self._store.jobs.place_in_queue(moved)  # Together, since one start moves them all.

    def _judge(
        self, queued: list[JobRecord], capacity: Capacity, accounts: Accounts
    ) -> tuple[list[queue.Decision], list[queue.Decision]]:
        """Of the jobs that wait for devices, in their order, and of those that wait for something else."""
        groups = {sweep: self._store.jobs.of_sweep(sweep) for sweep in {job.sweep for job in queued} if sweep}
        held = [
            queue.judge_size(job, capacity)
            or self._judge_parent(job)
            or queue.judge_data(job, groups.get(job.sweep or "", []))
            for job in queued
        ]
        ready = [job for job, decision in zip(queued, held, strict=True) if decision is None]
        planned = queue.plan(ready, self._store.jobs.with_status(*ACTIVE), capacity, accounts)
        if any(decision.action == "start" and decision.job.crashes for decision in planned):
            # This runs a trial job. A head that is shutting down fails every job at once, which would use up the tries.
            self._cluster.capacity(fresh=True)
        return planned, list(filter(None, held))

    def _judge_parent(self, job: JobRecord) -> queue.Decision | None:
        parents = filter(None, map(self._store.jobs.find, parent_ids(job.spec)))
        decisions = [decision for parent in parents if (decision := queue.judge_parent(job, parent))]
        return min(decisions, key=lambda decision: decision.action != "fail", default=None)

    def _carry_out(self, decision: queue.Decision, capacity: Capacity) -> None:
        job, reason, device = decision.job, one_line(decision.reason), decision.device or decision.job.device

        def decided(current: JobRecord) -> JobRecord:
            if current.spec != job.spec:
                return current
            if decision.action == "fail":
                return replace(self._failed(current, reason), user_error=decision.user_error)
            current = replace(current, reason=reason, device=device)
            return self._started(current, decision.most_workers, capacity) if decision.action == "start" else current

        if decision.action == "start":
            job = catch_up(job, self._store)  # whatever an earlier driver still wrote is not this attempt's
        if decision.action != "wait" or job.device != device:
            changed = self._update(job, decided, starts=decision.action == "start")
            if changed.status == "starting" and not changed.stop_requested:
                self._submit(changed)

    def _started(self, job: JobRecord, most_workers: int, capacity: Capacity) -> JobRecord:
        need = queue.need_for(job, capacity)
        hardware = capacity.hardware(need)
        return replace(
            job.holding(job.compute.min_workers * capacity.counts(need), self._clock()),
            hardware=hardware,
            price=price_of(hardware, self._store.settings.prices),
            most_workers=most_workers,
            workers=job.workers and job.compute.min_workers,
            awaits_nodes=False,
            queue_position=None,
            expected_start=None,
            status="starting",
            attempt=job.attempt + 1,
            submitted=False,
            attempt_first_seq=job.last_seq + 1,
            started_at=job.started_at or self._clock(),
        )

    def _failed(self, job: JobRecord, reason: str) -> JobRecord:
        job = job.holding(0, self._clock())
        return replace(job, status="failed", reason=one_line(reason), stop_requested=False, finished_at=self._clock())

    def _update(self, seen: JobRecord, change: Change, *, starts: bool = False) -> JobRecord:
        """Applies `change` unless the job has moved on since it was seen: to another attempt, or out of the queue."""

        def guarded(job: JobRecord) -> JobRecord:
            in_place = job.is_active if seen.is_active else job.status == seen.status
            return change(job) if in_place and job.attempt == seen.attempt else job

        job = (self._store.jobs.start if starts else self._store.jobs.change)(seen.id, guarded)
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
