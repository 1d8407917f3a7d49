import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, insert, select

from mixtune import __version__
from mixtune.client import JobStatus
from mixtune_service.store import tables
from mixtune_service.store.database import Database
from tests.service.site import numbered, spec, step
from tests.service.store.keep_release import KEY, RELEASES


def as_far_as(kept, answer):
    """`answer` without the fields that were added since `kept`."""
    if isinstance(kept, dict):
        return {name: as_far_as(value, answer[name]) for name, value in kept.items()}
    return [as_far_as(*pair) for pair in zip(kept, answer, strict=True)] if isinstance(kept, list) else answer


def restore(release, url, folder):
    """The dump is SQLite's, so PostgreSQL gets that release's schema from its migrations, and then the rows."""
    file = url.removeprefix("sqlite:///") if url.startswith("sqlite") else folder / "kept.db"
    with closing(sqlite3.connect(file)) as kept:
        kept.executescript((RELEASES / f"{release}.sql").read_text())
    if url.startswith("sqlite"):
        return
    with closing(Database(f"sqlite:///{file}")) as source, closing(Database(url)) as target:
        (schema := MetaData()).reflect(source.engine)
        with source.read() as reading, target.write() as writing:
            config = Config(attributes={"connection": writing})
            config.set_main_option("script_location", str(Path(tables.__file__).with_name("migrations")))
            command.upgrade(config, MigrationContext.configure(reading).get_current_revision())
            for table in schema.sorted_tables:
                if table.name != "alembic_version":
                    writing.execute(insert(table), [row._asdict() for row in reading.execute(select(table))])


@pytest.mark.parametrize("release", sorted({__version__, *(file.stem for file in RELEASES.glob("*.sql"))}))
def test_the_database_of_each_release_opens_whole_and_its_jobs_go_on(make_site, database_url, tmp_path, release):
    restore(release, database_url, tmp_path)
    site = make_site(database_url=database_url, secrets_key="k" * 32)
    with site.store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.schema) == []
    assert set(site.store.jobs.counts()) == set(get_args(JobStatus))

    with site.http() as http:
        http.headers["Authorization"] = f"Bearer {KEY}"
        for path, kept in json.loads((RELEASES / f"{release}.json").read_text()).items():
            assert as_far_as(kept, http.get(path).json()) == kept, path
        (queued,) = site.store.jobs.with_status("queued")
        assert http.post("/v1/jobs", json=queued.spec, headers={"Idempotency-Key": "kept"}).json()["id"] == queued.id
        assert http.put("/v1/secrets/HF_TOKEN", json={"value": "hf_new"}).is_success

    site.reconcile()  # on a new cluster, as after an upgrade
    assert [job.attempt for job in site.store.jobs.with_status("starting")] == [2, 1]
    assert site.job(queued.id).status == "starting"


def test_an_outside_run_of_the_release_goes_on_reporting_and_is_still_asked_to_pause(make_site, tmp_path):
    restore("0.1.0-outside-runs", url := f"sqlite:///{tmp_path / 'kept.db'}", tmp_path)
    site = make_site(database_url=url)
    (going,) = site.store.jobs.active_outside()
    events = [event.model_dump(mode="json") for event in numbered([step(2)], first=2)]
    report = {"output": "s3://bucket/going", "began_at": 1.5, "spec": spec(), "events": events}
    receipt = site.http().post("/v1/runs", json=report, headers={"Authorization": f"Bearer {KEY}"}).json()
    assert receipt == {"job_id": going.id, "last_seq": 2, "stop": True}
    assert (going.desired_state, site.store.jobs.with_status("failed")[0].crashes) == ("pause", 4)
