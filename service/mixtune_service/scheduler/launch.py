"""Turns a job into the command that Ray runs."""

import json
import secrets
from typing import Any

from mixtune.spec import parse_evaluation
from mixtune.spec.job import stored_spec
from mixtune.spec.sweep import SHARED_DATA_VARIABLE
from mixtune_service.inputs import confinement, located
from mixtune_service.scheduler.cluster import Submission
from mixtune_service.store.records import JobRecord, hash_secret
from mixtune_service.store.store import Store
from mixtune_service.sweeps.data import has_prepared, preparer
from mixtune_service.team_access import grant


def write_launch_files(job: JobRecord, store: Store) -> str:
    """Stores the attempt's spec and its token, which must stay out of Ray's job record. Returns the token's hash."""
    folder, token = store.places.launch_folder(job), secrets.token_urlsafe(32)
    (folder / "spec.json").write_bytes(json.dumps(_settings(job, store)).encode())
    (folder / "token").write_bytes(token.encode())
    if path := (folder / "token").local:
        path.chmod(0o640)
    return hash_secret(token)


def _settings(job: JobRecord, store: Store) -> dict[str, Any]:
    if job.kind == "training":
        training, compute = located(stored_spec(job.spec), store), job.compute
        if job.most_workers and job.most_workers < compute.max_workers:
            training = training.changed({"compute.workers": [compute.min_workers, job.most_workers]})
        return training.given()
    spec = located(parse_evaluation(job.spec), store)
    return spec.changed({"compute.device": job.device or spec.compute.device}).given()


def submission(job: JobRecord, store: Store, api_url: str) -> Submission:
    """Also stores the team's secrets as they are now, encrypted for this attempt."""
    folder, run = store.places.launch_folder(job), store.places.run(job)
    arguments = [
        *("-m", "mixtune", "train" if job.kind == "training" else "eval-job", str(folder / "spec.json")),
        *("--output", str(run)),
        *("--report-to", f"{api_url}/v1/jobs/{job.id}/events"),
        *("--token-file", str(folder / "token")),
    ]
    environment = {
        **confinement(store.jobs.needed_ids(job), store, own=run.location).as_environment(),
        **grant(job.team, folder / "secrets", store),
        # Ray kills a driver this long after asking it to stop; its own default of 3 seconds saves nothing.
        "RAY_JOB_STOP_WAIT_TIME_S": str(store.settings.stop_seconds),
    }
    if job.sweep and (origin := preparer(job, store.jobs.of_sweep(job.sweep))) and has_prepared(origin):
        environment[SHARED_DATA_VARIABLE] = str(store.places.run(origin))
    return Submission(job.submission_id, arguments, environment)
