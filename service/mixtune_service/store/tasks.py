"""Inspections and exports. A replica leases one while it works on it, so another takes over if it dies."""

import time
from dataclasses import asdict, replace

from sqlalchemy import delete, func, insert, select, update

from mixtune_service.refusals import QueueFull
from mixtune_service.store.database import Database
from mixtune_service.store.records import TaskRecord
from mixtune_service.store.tables import tasks

LEASE_SECONDS = 30.0
_OPEN = tasks.c.status.in_(("queued", "running"))


class Tasks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def ensure(self, task: TaskRecord, max_queued: int) -> TaskRecord:
        """Queue the task, unless one with its id is already under way or done. A failed one is tried anew."""
        with self._database.exclusive() as connection:
            row = connection.execute(select(tasks).where(tasks.c.id == task.id)).first()
            if row is not None and row.status != "failed":
                return TaskRecord(**row._asdict())
            waiting = connection.execute(select(func.count()).where(_OPEN, tasks.c.team == task.team)).scalar_one()
            if waiting >= max_queued:
                raise QueueFull(f"Team {task.team} already has {waiting} inspections and exports waiting. Try later.")
            connection.execute(delete(tasks).where(tasks.c.id == task.id))
            connection.execute(insert(tasks).values(asdict(task)))
        return task

    def find(self, task_id: str) -> TaskRecord | None:
        with self._database.read() as connection:
            row = connection.execute(select(tasks).where(tasks.c.id == task_id)).first()
        return None if row is None else TaskRecord(**row._asdict())

    def lease(self, kind: str, now: float) -> TaskRecord | None:
        """The oldest task of this kind that nobody is working on."""
        free = select(tasks).where(_OPEN, tasks.c.kind == kind, tasks.c.leased_until < now)
        with self._database.write() as connection:
            row = connection.execute(free.order_by(tasks.c.created_at).limit(1).with_for_update()).first()
            if row is None:
                return None
            task = TaskRecord(**row._asdict())
            task = replace(task, status="running", tries=task.tries + 1, leased_until=now + LEASE_SECONDS)
            connection.execute(update(tasks).where(tasks.c.id == task.id).values(asdict(task)))
        return task

    def save(self, task: TaskRecord) -> bool:
        """False when the lease has passed to someone else, or the task is gone."""
        leased = update(tasks).where(tasks.c.id == task.id, tasks.c.tries == task.tries)
        with self._database.write() as connection:
            return bool(connection.execute(leased.values(asdict(task))).rowcount)

    def renew(self, task: TaskRecord) -> bool:
        return self.save(replace(task, leased_until=time.time() + LEASE_SECONDS))

    def finished_exports(self, job_id: str) -> list[TaskRecord]:
        finished = select(tasks).where(tasks.c.id.startswith(job_id), tasks.c.status == "succeeded")
        with self._database.read() as connection:
            found = [TaskRecord(**row._asdict()) for row in connection.execute(finished)]
        return [task for task in found if task.result and "folder" in task.result]

    def remove(self, task_id: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(tasks).where(tasks.c.id == task_id))

    def remove_exports(self, job_id: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(tasks).where(tasks.c.id.startswith(job_id)))

    def remove_inspections(self, created_before: float) -> None:
        with self._database.write() as connection:
            connection.execute(delete(tasks).where(tasks.c.kind == "inspection", tasks.c.created_at < created_before))
