"""What takes `database_url` runs on SQLite and on PostgreSQL."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from mixtune.errors import UserError
from mixtune.runs.events import NoticeEvent, StatusEvent
from mixtune_service.refusals import Conflict, NotFound, QueueFull
from mixtune_service.store import tables
from mixtune_service.store.database import Database
from mixtune_service.store.records import Caller, JobRecord, TaskRecord, UploadRecord, new_id
from tests.service.site import CALLER, numbered, spec, step


@pytest.fixture
def store(make_site, database_url):
    return make_site(database_url=database_url).store


def job(team="default", **fields):
    return JobRecord(new_id("job"), team, spec(), **fields)


def at_once(count, action):
    with ThreadPoolExecutor(count) as threads:
        return [future.exception() or future.result() for future in [threads.submit(action, n) for n in range(count)]]


def test_replicas_that_start_together_migrate_to_the_declared_schema(database_url):
    databases = [Database(database_url) for _ in range(3)]
    assert at_once(3, lambda n: databases[n].migrate()) == [None] * 3
    with databases[0].write() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.schema) == []
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UserError, match="A newer mixtune"):
        databases[1].migrate()
    for database in databases:
        database.close()


def test_a_new_sqlite_file_that_another_is_writing_is_waited_for(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/new.db")
    with ThreadPoolExecutor(1) as thread, closing(sqlite3.connect(tmp_path / "new.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        migrated = thread.submit(database.migrate)
        with pytest.raises(TimeoutError):
            migrated.result(timeout=0.3)
    migrated.result()
    with database.read() as connection:
        assert connection.scalar(text("PRAGMA journal_mode")) == "wal"
    database.close()


def test_a_second_service_joins_only_on_postgresql_with_an_outside_ray(store, database_url):
    other = Database(database_url)
    for own_rays in [(False, False), (True, False), (False, True), (True, True)]:
        allowed = not other.is_sqlite and not any(own_rays)
        with (
            store.database.serving(own_ray=own_rays[0]),
            nullcontext() if allowed else pytest.raises(UserError, match="Another mixtune serve"),
            other.serving(own_ray=own_rays[1]),
        ):
            other.ping()
    other.close()


def test_jobs_are_paged_newest_first_within_a_team(store):
    ours = [store.jobs.create(job(), metadata={'a "b"': str(n % 2)}) for n in range(5)][::-1]
    theirs = store.jobs.create(job("other"))
    store.jobs.change(ours[1].id, lambda job: replace(job, status="paused"))

    first = store.jobs.page(CALLER, limit=1)
    rest = store.jobs.page(CALLER, limit=4, after=ours[0].id)
    assert (first.items, first.has_more) == ([ours[0]], True)
    assert ([job.id for job in rest.items], rest.has_more) == ([job.id for job in ours[1:]], False)
    assert [job.id for job in store.jobs.page(CALLER, limit=9, status="paused").items] == [ours[1].id]
    assert store.jobs.page(CALLER, limit=9, metadata={'a "b"': "0"}).items == ours[::2]
    assert store.jobs.page(Caller("any", admin=True), limit=1).items == [theirs]
    with pytest.raises(NotFound):
        store.jobs.page(CALLER, limit=1, after=theirs.id)


def test_one_idempotency_key_makes_one_job_in_each_team(store):
    made = at_once(20, lambda _: store.jobs.create(job(idempotency_key="k", request_digest="same")).id)
    assert len(set(made)) == 1
    assert store.jobs.create(job("other", idempotency_key="k", request_digest="same")).id != made[0]
    with pytest.raises(Conflict, match="different request"):
        store.jobs.create(job(idempotency_key="k", request_digest="other"))


def test_the_queue_limit_and_changes_hold_under_concurrency(store):
    results = at_once(12, lambda _: store.jobs.create(job(), max_queued=3))
    assert sum(isinstance(result, QueueFull) for result in results) == 9
    one = store.jobs.with_status("queued")[0]
    at_once(12, lambda _: store.jobs.change(one.id, lambda job: replace(job, attempt=job.attempt + 1)))
    assert store.jobs.find(one.id).attempt == 12


def test_events_are_stored_once_and_never_past_a_gap(store):
    one = store.jobs.create(job(status="starting"))
    events = numbered(
        [StatusEvent(status="preparing", reason="a\0b"), step(1), NoticeEvent(message="\0é"), step(2), step(3)]
    )
    assert store.events.append(one.id, events[:1]).reason == r"a\x00b"
    assert store.events.append(one.id, events[2:]).last_seq == 1
    assert {job.last_seq for job in at_once(8, lambda _: store.events.append(one.id, events))} == {5}

    told = store.jobs.find(one.id)
    assert (told.status, told.step, told.progress, told.eta_seconds) == ("running", 3, 0.3, 7)
    assert list(store.events.of_types(told, "status", "step", "notice")) == events
    assert [seq for seq, _ in store.events.after(one.number, 1, 2).items] == [2, 3]
    assert [seq for seq, _ in store.events.before(one.number, 5, 9).items] == [4, 3, 2, 1]

    store.jobs.remove(told)
    with store.database.read() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.events)) == 0


def test_a_file_is_either_deleted_or_needed_never_both(store):
    for _ in range(5):
        file = UploadRecord(new_id("file"), "default", state="ready")
        store.files.begin(file)
        actions = [lambda id: store.jobs.create(job(), needed_ids=[id]), store.files.mark_deleted]
        results = at_once(2, lambda n: actions[n](file.id))  # noqa: B023
        assert sum(isinstance(result, Conflict) for result in results) == 1


def test_keys_are_stored_hashed_and_stay_revoked(store):
    key, secret = store.keys.create("red", "Laptop")
    assert store.keys.caller(secret) == Caller("red", "Laptop")
    with store.database.read() as connection:
        assert secret[-20:] not in str(connection.execute(select(tables.keys)).all())
    store.keys.revoke(key.id)
    store.keys.adopt_admin_key(secret)
    assert store.keys.caller(secret) is None
    assert store.keys.any_made()

    store.keys.adopt_admin_key("first")
    store.keys.adopt_admin_key("second")
    assert store.keys.caller("first") is None
    assert store.keys.caller("second").admin


def test_a_task_passes_on_only_when_its_lease_runs_out(store):
    task, now = TaskRecord("t", "default", "export", {}), time.time()
    store.tasks.ensure(task, max_queued=1)
    store.tasks.ensure(task, max_queued=1)
    with pytest.raises(QueueFull):
        store.tasks.ensure(replace(task, id="u"), max_queued=1)
    (first,) = filter(None, at_once(4, lambda _: store.tasks.lease("export", now)))
    second = store.tasks.lease("export", now + 60)
    assert not store.tasks.save(replace(first, status="failed"))
    assert store.tasks.save(replace(second, status="succeeded", result={"a": 1}))
    assert store.tasks.find("t").result == {"a": 1}
