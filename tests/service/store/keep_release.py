"""Keeps a small database of this release, and what the API says about it, for every later release to open.

Run it once for each release: python -m tests.service.store.keep_release
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from mixtune import __version__
from mixtune.runs.events import EvalEvent, MixEvent, NoticeEvent, SourceEval, StatusEvent
from tests.service.site import Site, spec, step

RELEASES = Path(__file__).with_name("releases")
KEY = "a-key-that-opens-only-the-kept-test-database"


def fill(site, http):
    """Rows in every table, events of every type, and a job in every status. Returns the paths that show them."""
    site.store.keys.revoke(site.store.keys.create("red", "An old laptop")[0].id)
    file_id = http.post("/v1/files", files={"file": ("données.jsonl", b"rows")}).json()["id"]
    request = {"model": "tests/model", "training_file": file_id, "metadata": {"owner": "qa"}}
    done = http.post("/v1/fine_tuning/jobs", json=request).json()["id"]
    site.reconcile()
    held_out = EvalEvent(step=0, sources={"training": SourceEval(loss=2.5, loss_tokens=40)})
    mix = MixEvent(step=1, weights={"training": 1}, reason="From the spec.")
    site.write(done, StatusEvent(status="running", step=0), held_out, mix, step(1), NoticeEvent(message="A notice."))
    site.save(done, 1)
    site.succeed(done)
    site.end(site.start(), "FAILED", 2, "Error: The source client is empty.")
    for action in ("pause", "cancel"):
        http.post(f"/v1/jobs/{site.submit()}/{action}")
    running, _starting = site.start(), site.start()
    site.write(running, step(1))
    http.post("/v1/jobs", json=spec(model=f"job:{done}", priority=3), headers={"Idempotency-Key": "kept"})
    site.reconcile(seconds_later=60)
    inspection = http.post("/v1/inspections", json=spec()).json()["id"]
    return [
        "/v1/files",
        "/v1/jobs",
        f"/v1/jobs/{done}/events",
        f"/v1/jobs/{done}/metrics",
        "/v1/fine_tuning/jobs?metadata[owner]=qa",
        f"/v1/inspections/{inspection}",
    ]


def main():
    with tempfile.TemporaryDirectory() as home:
        site = Site(Path(home))
        site.store.keys.adopt_admin_key(KEY)
        with site.http() as http:
            http.headers["Authorization"] = f"Bearer {KEY}"
            answers = {path: http.get(path).json() for path in fill(site, http)}
        with closing(sqlite3.connect(Path(home) / "mixtune.db")) as database:
            (RELEASES / f"{__version__}.sql").write_text("\n".join(database.iterdump()) + "\n")
    (RELEASES / f"{__version__}.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main()
