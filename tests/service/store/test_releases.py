import json
import sqlite3
from contextlib import closing
from typing import get_args

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from mixtune import __version__
from mixtune.client import JobStatus
from mixtune_service.store import tables
from tests.service.store.keep_release import KEY, RELEASES


def as_far_as(kept, answer):
    """`answer` without the fields that were added since `kept`."""
    if isinstance(kept, dict):
        return {name: as_far_as(value, answer[name]) for name, value in kept.items()}
    return [as_far_as(*pair) for pair in zip(kept, answer, strict=True)] if isinstance(kept, list) else answer


@pytest.mark.parametrize("release", sorted({__version__, *(file.stem for file in RELEASES.glob("*.sql"))}))
def test_the_database_of_each_release_opens_whole_and_its_jobs_go_on(make_site, tmp_path, release):
    with closing(sqlite3.connect(tmp_path / "kept.db")) as database:
        database.executescript((RELEASES / f"{release}.sql").read_text())
    site = make_site(database_url=f"sqlite:///{tmp_path / 'kept.db'}")
    with site.store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.schema) == []
    assert set(site.store.jobs.counts()) == set(get_args(JobStatus))

    with site.http() as http:
        http.headers["Authorization"] = f"Bearer {KEY}"
        for path, kept in json.loads((RELEASES / f"{release}.json").read_text()).items():
            assert as_far_as(kept, http.get(path).json()) == kept, path
        (queued,) = site.store.jobs.with_status("queued")
        assert http.post("/v1/jobs", json=queued.spec, headers={"Idempotency-Key": "kept"}).json()["id"] == queued.id

    site.reconcile()  # on a new cluster, as after an upgrade
    assert [job.attempt for job in site.store.jobs.with_status("starting")] == [2, 1]
    assert site.job(queued.id).status == "starting"
