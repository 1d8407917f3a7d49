"""Jobs. Every change is a function of the current row, applied while that row is locked."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, false, func, insert, select, true, update

from mixtune.client.objects import AT_REST, JobKind, JobStatus
from mixtune_service.refusals import Conflict, NotFound, QueueFull
from mixtune_service.store.database import Database
from mixtune_service.store.records import ACTIVE, UNFINISHED, Caller, JobRecord, RecordPage
from mixtune_service.store.tables import files, jobs, labels, needs, tasks
from mixtune_service.store.usage import book, has_room_for, require_disk
from mixtune_service.store.webhooks import announce

Change = Callable[[JobRecord], JobRecord]

_BY_ID = select(jobs).where(jobs.c.id == bindparam("id"), jobs.c.deleted == false())
_LOCKED = _BY_ID.with_for_update(key_share=True)
_UPDATE = update(jobs).where(jobs.c.number == bindparam("job"))


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        job: JobRecord,
        *,
        needed_ids: Collection[str] = (),
        metadata: Mapping[str, str] | None = None,
        max_queued: int | None = None,
        others: Sequence[tuple[JobRecord, Collection[str]]] = (),
    ) -> JobRecord:
        """Returns the earlier job instead when the idempotency key has been used for the same request.

        `others` are the rest of its sweep, each with the ids that it needs. All are made, or none.
        """
        with self._database.exclusive() as connection:
            if earlier := _repeated(connection, job):
                return earlier
            if job.output is None:
                _require_room(connection, job.team, max_queued, 1 + len(others))
            number, *_ = (_insert(connection, *one) for one in ((job, needed_ids), *others))
            for name, value in (metadata or {}).items():
                connection.execute(insert(labels).values(job=number, name=name, value=value))
        return replace(job, number=number)

    def require_room(self, team: str, max_queued: int, count: int) -> None:
        with self._database.read() as connection:
            _require_room(connection, team, max_queued, count)

    def repeated(self, job: JobRecord) -> JobRecord | None:
        with self._database.read() as connection:
            return _repeated(connection, job)

    def find(self, job_id: str) -> JobRecord | None:
        with self._database.read() as connection:
            row = connection.execute(_BY_ID, {"id": job_id}).first()
        return None if row is None else JobRecord(**row._asdict())

    def get(self, job_id: str, caller: Caller, param: str | None = None) -> JobRecord:
        job = self.find(job_id)
        if job is None or not caller.sees(job.team):
            raise _no_such_job(job_id, param)
        return job

    def page(
        self,
        caller: Caller,
        *,
        limit: int,
        after: str | None = None,
        status: JobStatus | None = None,
        kind: JobKind | None = "training",
        metadata: Mapping[str, str] | None = None,
    ) -> RecordPage[JobRecord]:
        """Newest first."""
        conditions: list[ColumnElement[bool]] = [jobs.c.deleted != true()]  # `!=` keeps planners off that index
        if not caller.admin:
            conditions.append(jobs.c.team == caller.team)
        if after is not None:
            conditions.append(jobs.c.number < self.get(after, caller, "after").number)
        if status is not None:
            conditions.append(jobs.c.status == status)
        if kind is not None:
            conditions.append(jobs.c.kind == kind)
        for name, value in (metadata or {}).items():
            conditions.append(
                exists().where(labels.c.job == jobs.c.number, labels.c.name == name, labels.c.value == value)
            )
        with self._database.read() as connection:
            rows = connection.execute(select(jobs).where(*conditions).order_by(jobs.c.number.desc()).limit(limit + 1))
            return RecordPage.of([JobRecord(**row._asdict()) for row in rows], limit)

    def with_status(self, *statuses: JobStatus) -> list[JobRecord]:
        """Of the jobs that the service runs itself; oldest first."""
        return self._where(jobs.c.status.in_(statuses) & jobs.c.output.is_(None))

    def active_outside(self) -> list[JobRecord]:
        return self._where(jobs.c.status.in_(ACTIVE) & jobs.c.output.is_not(None))

    def of_sweep(self, sweep: str) -> list[JobRecord]:
        return self._where((jobs.c.sweep == sweep) & (jobs.c.deleted != true()))

    def with_ids(self, ids: Collection[str]) -> list[JobRecord]:
        return self._where(jobs.c.id.in_(ids) & (jobs.c.deleted != true()))

    def paused_by_limits(self) -> list[JobRecord]:
        return self._where((jobs.c.status == "paused") & jobs.c.over_limit.is_not(None))

    def of_changing_size(self, most_unmeasured: int = 200) -> list[JobRecord]:
        """Those that run, those that have been exported lately, and some that were never measured."""
        unmeasured = select(jobs.c.number).where(jobs.c.disk_bytes.is_(None), jobs.c.attempt > 0).limit(most_unmeasured)
        lately = select(tasks.c.arguments).where(tasks.c.kind == "export", tasks.c.leased_until > time.time() - 120)
        with self._database.read() as connection:
            exported = [arguments["job"] for arguments in connection.scalars(lately)]
        return self._where(jobs.c.status.in_(ACTIVE) | jobs.c.id.in_(exported) | jobs.c.number.in_(unmeasured))

    def largest(self, team: str | None, most: int) -> list[JobRecord]:
        query = select(jobs).where(jobs.c.disk_bytes > 0, jobs.c.deleted != true())
        query = (query if team is None else query.filter_by(team=team)).order_by(jobs.c.disk_bytes.desc()).limit(most)
        with self._database.read() as connection:
            return [JobRecord(**row._asdict()) for row in connection.execute(query)]

    def place_in_queue(self, places: Sequence[tuple[JobRecord, str, int, float | None]]) -> None:
        """Each job with why it waits, its position and its expected start."""
        rows = [
            {"job": job.number, "reason": reason, "queue_position": position, "expected_start": start}
            for job, reason, position, start in places
        ]
        with self._database.exclusive() as connection:
            connection.execute(_UPDATE.where(jobs.c.status == "queued"), rows)

    def marks(self, numbers: Collection[int]) -> dict[int, tuple[int, JobStatus]]:
        """The last event and the status of each of these jobs: all that an event stream waits on."""
        query = select(jobs.c.number, jobs.c.last_seq, jobs.c.status).where(jobs.c.number.in_(numbers))
        with self._database.read() as connection:
            return {number: (last_seq, status) for number, last_seq, status in connection.execute(query)}

    def counts(self) -> dict[str, int]:
        with self._database.read() as connection:
            rows = connection.execute(select(jobs.c.status, func.count()).group_by(jobs.c.status))
            return {row[0]: row[1] for row in rows}

    def needed_ids(self, job: JobRecord) -> list[str]:
        with self._database.read() as connection:
            return _needed_ids(connection, job)

    def change(self, job_id: str, change: Change) -> JobRecord:
        with self._database.write() as connection:
            return change_job(connection, job_id, change)

    def start(self, job_id: str, change: Change) -> JobRecord:
        """A change that may give a job GPUs. Even two reconcilers at once cannot exceed its team's limit."""
        with self._database.exclusive() as connection:

            def checked(job: JobRecord) -> JobRecord:
                changed = change(job)
                return changed if has_room_for(connection, changed) else job

            return change_job(connection, job_id, checked)

    def requeue(self, job_id: str, change: Change, max_queued: int | None) -> JobRecord:
        """A change that may bring a job back to the queue, which needs what its creation needed."""
        with self._database.exclusive() as connection:

            def checked(job: JobRecord) -> JobRecord:
                changed = change(job)
                if changed.status == "queued" and job.status != "queued":
                    _require_room(connection, job.team, max_queued, 1)
                    _require_present(connection, _needed_ids(connection, job))
                if job.status == "succeeded":
                    require_unneeded(connection, job.id)  # training on would change the model beneath its user
                return changed

            return change_job(connection, job_id, checked)

    def mark_deleted(self, job_id: str) -> JobRecord:
        def hide(job: JobRecord) -> JobRecord:
            if not job.is_finished:
                raise Conflict(f"Job {job.id} is {job.status}. Cancel it, and delete it once it has stopped.")
            return replace(job, deleted=True, idempotency_key=None)

        with self._database.exclusive() as connection:
            require_unneeded(connection, job_id)
            return change_job(connection, job_id, hide)

    def marked_deleted(self) -> list[JobRecord]:
        return self._where(jobs.c.deleted == true())

    def remove(self, job: JobRecord) -> None:
        with self._database.write() as connection:
            connection.execute(delete(jobs).where(jobs.c.number == job.number))

    def _where(self, condition: ColumnElement[bool]) -> list[JobRecord]:
        with self._database.read() as connection:
            found = [JobRecord(**row._asdict()) for row in connection.execute(select(jobs).where(condition))]
        return sorted(found, key=lambda job: job.number)


def change_job(connection: Connection, job_id: str, change: Change) -> JobRecord:
    row = connection.execute(_LOCKED, {"id": job_id}).first()
    if row is None:
        raise _no_such_job(job_id)
    before = row._asdict()
    job = change(earlier := JobRecord(**before))
    if changed := {name: value for name, value in vars(job).items() if value != before[name]}:
        connection.execute(_UPDATE, {"job": job.number, **changed})
    if "gpus_since" in changed and job.gpus_since:
        book(connection, earlier, job.gpus_since)
    if "status" in changed and job.status in AT_REST:
        announce(connection, job)
    return job


def _insert(connection: Connection, job: JobRecord, needed_ids: Collection[str]) -> int:
    _require_present(connection, needed_ids)
    values = {name: value for name, value in asdict(job).items() if name != "number"}
    number: int = connection.execute(insert(jobs).returning(jobs.c.number), values).scalar_one()
    for needed_id in set(needed_ids):
        connection.execute(insert(needs).values(job=number, needed_id=needed_id))
    return number


def require_unneeded(connection: Connection, needed_id: str) -> None:
    users = select(jobs.c.id).join(needs).where(needs.c.needed_id == needed_id, jobs.c.status.in_(UNFINISHED))
    if user := connection.scalar(users.limit(1)):
        raise Conflict(f"Job {user} still needs {needed_id}. Let that job finish, or cancel it, first.")


def _no_such_job(job_id: str, param: str | None = None) -> NotFound:
    return NotFound(f"There is no job {job_id!r}. `mixtune jobs` lists yours.", param=param)


def _needed_ids(connection: Connection, job: JobRecord) -> list[str]:
    return list(connection.scalars(select(needs.c.needed_id).where(needs.c.job == job.number)))


def _repeated(connection: Connection, job: JobRecord) -> JobRecord | None:
    if job.idempotency_key is None:
        return None
    same_key = select(jobs).where(jobs.c.team == job.team, jobs.c.idempotency_key == job.idempotency_key)
    row = connection.execute(same_key).first()
    if row is None:
        return None
    if row.request_digest != job.request_digest:
        raise Conflict(
            f"This Idempotency-Key already made job {row.id}, from a different request. Use a new key for a new job.",
            param="Idempotency-Key",
        )
    return JobRecord(**row._asdict())


def _require_room(connection: Connection, team: str, max_queued: int | None, count: int) -> None:
    require_disk(connection, team)
    queued = select(func.count()).where(jobs.c.team == team, jobs.c.status == "queued")
    if max_queued is not None and connection.execute(queued).scalar_one() + count > max_queued:
        reaches = "has reached" if count == 1 else f"would, with these {count}, pass"
        raise QueueFull(f"Team {team} {reaches} its limit of {max_queued} queued jobs. Wait, or cancel one.")


def _require_present(connection: Connection, ids: Collection[str]) -> None:
    present = {
        *connection.scalars(select(files.c.id).where(files.c.id.in_(ids), files.c.state == "ready")),
        *connection.scalars(select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.deleted != true())),
    }
    if gone := sorted(set(ids) - present):
        raise Conflict(f"This job needs {gone[0]}, which has been deleted. Submit a new job with what replaces it.")
