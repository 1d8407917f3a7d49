"""Examines a deployment from where the service runs, with the service's settings."""

import re
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from mixtune.cluster.gpus import unused_gpu
from mixtune.doctor import probes, verdicts
from mixtune.doctor.facts import MARKER, PHASE_MARKER, ClusterSurvey, Finding, Machine
from mixtune.errors import UserError
from mixtune.runs.storage import Location
from mixtune_service.reasons import cause_in
from mixtune_service.scheduler.cluster import ClusterUnavailable, Submission
from mixtune_service.scheduler.ray_http import Address, RayHttp, token_from_environment
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.database import Database
from mixtune_service.store.records import new_id
from mixtune_trainers.sizing.devices import KERNEL_ADVICE, kernel_fault

_SURVEY_SECONDS = 600

Say = Callable[[str], None]


def examine(settings: ServiceSettings, wait: float, say: Say) -> Iterator[Finding]:
    """`say` is told what is waited for."""
    yield check_database(settings)
    yield check_secrets(settings)
    storage = settings.storage_location
    test_file = storage / new_id("doctor") / "witness"
    say(f"Trying {storage} and the Hub.")
    if unwritable := _write(test_file, settings):
        yield unwritable
    try:
        here = Machine(name="This machine", versions=probes.versions(), hub=probes.hub())
        survey = yield from _check_cluster(settings, test_file, wait, say)
    finally:
        if not unwritable:
            test_file.parent.delete()
    nodes = [node for node in survey.nodes if not node.error] if survey else []
    yield from verdicts.on_versions(here, nodes)
    if survey:
        yield from verdicts.on_nodes(survey.nodes)
        yield from verdicts.on_devices(nodes, survey.pools)
        yield verdicts.on_all_reduce(survey.all_reduce)
    elif not settings.ray_url:
        say("Asking PyTorch for the GPUs.")
        yield _own_devices()
    if not unwritable:
        yield from verdicts.on_storage(str(storage), nodes)
    yield from verdicts.on_hub([here, *nodes])


def check_database(settings: ServiceSettings) -> Finding:
    """Makes and migrates nothing."""
    fix = "Check MIXTUNE_DATABASE_URL and its password (PGPASSWORD), and that the database is up and lets this pod in."
    try:
        with closing(Database(settings.database)) as database:
            url = database.engine.url
            if database.is_sqlite and not Path(url.database or "").exists():
                return Finding(check="database", level="ok", message=f"The service will make {url.database}.")
            with database.read() as connection:
                connection.dialect.get_table_names(connection)
    except (UserError, DBAPIError) as error:
        cause = str(error.orig if isinstance(error, DBAPIError) else error).splitlines()[0]
        return Finding(check="database", level="failed", message=cause, fix=fix)
    place = url.database if database.is_sqlite else f"{url.database} on {url.host}"
    return Finding(check="database", level="ok", message=f"{place} answers.")


def check_secrets(settings: ServiceSettings) -> Finding:
    if not settings.secrets_key and not settings.database.startswith("sqlite"):
        fix = "Set MIXTUNE_SECRETS_KEY to the output of `openssl rand -hex 32`, the same on every replica."
        return Finding(check="secrets", level="warning", message="Teams cannot store secrets of their own.", fix=fix)
    shared = ", ".join(settings.shared_secrets) or "nothing (MIXTUNE_SHARED_SECRETS)"
    message = f"Teams can store their own. Once there are keys, the operator's are shared for {shared}."
    return Finding(check="secrets", level="ok", message=message)


def _write(test_file: Location, settings: ServiceSettings) -> Finding | None:
    storage = settings.storage_location
    try:
        if not settings.storage:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)  # As private as the service would make it.
        test_file.write_bytes(b"Do the nodes see this?")
    except OSError as error:
        fix = "Check MIXTUNE_STORAGE, that the bucket or volume exists, and this machine's credentials."
        return Finding(check="storage", level="failed", message=f"Cannot write to {storage}: {error}", fix=fix)
    return None


def _check_cluster(
    settings: ServiceSettings, test_file: Location, wait: float, say: Say
) -> Generator[Finding, None, ClusterSurvey | None]:
    if not (url := settings.ray_url):
        yield Finding(check="ray", level="skipped", message="MIXTUNE_RAY_URL is not set, so mixtune embeds its own.")
        return None
    try:
        with closing(RayHttp(lambda: Address(url, token_from_environment()), settings.python)) as cluster:
            cluster.ping()
            log = _run_survey(cluster, test_file, wait, say)
    except ClusterUnavailable as error:
        fix = "MIXTUNE_RAY_URL is the head's dashboard, port 8265. Check that the head is up and lets this pod in."
        yield Finding(
            check="ray", level="failed", message=f"{url}: {error}", fix=None if "token" in str(error) else fix
        )
        return None
    if not (printed := re.search(f"^{MARKER}(.*)", log, re.MULTILINE)):
        fix = "Run the head from the API's image, or set MIXTUNE_PYTHON to the head's Python that has this mixtune."
        yield Finding(check="ray", level="failed", message=f"Its head cannot run mixtune: {cause_in(log)}", fix=fix)
        return None
    survey = ClusterSurvey.model_validate_json(printed[1])
    yield Finding(check="ray", level="ok", message=f"{url} runs jobs. Nodes up: {len(survey.nodes)}.")
    return survey


def _run_survey(cluster: RayHttp, test_file: Location, wait: float, say: Say) -> str:
    name, deadline = new_id("mixtune-doctor"), time.monotonic() + wait + _SURVEY_SECONDS
    # The tasks ask for no GPU, so that busy nodes answer. They must still see the GPUs.
    environment = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    cluster.submit(Submission(name, ["-m", "mixtune.doctor.survey", str(test_file), str(wait)], environment))
    try:
        told = None
        while (job := cluster.job(name)) and not job.has_ended:
            phases = re.findall(f"^{PHASE_MARKER}(.*)", cluster.logs(name) or "", re.MULTILINE)
            phase = phases[-1] if phases else "Waiting for Ray's head to start a job"
            if phase != told:
                say(f"{(told := phase)}.")
            if time.monotonic() > deadline:
                raise ClusterUnavailable(f"Gave up the job {name} after {wait + _SURVEY_SECONDS:g} s, at: {phase}.")
            time.sleep(1)
        return cluster.logs(name) or (job.message if job else "")
    finally:
        with suppress(ClusterUnavailable):
            cluster.stop(name)


def _own_devices() -> Finding:
    usable, build = probes.gpus()
    if usable and (fault := kernel_fault()):
        return Finding(check="devices", level="failed", message=f"{fault}.", fix=KERNEL_ADVICE)
    if usable:
        return Finding(check="devices", level="ok", message=f"{usable} x GPU, with {build}.", fix=verdicts.GPU_CHECK)
    if unused_gpu():
        message = f"This machine has a GPU, but PyTorch, built for {build or 'CPUs only'}, cannot use it."
        fix = "Install the GPU's driver, and a CUDA or ROCm build of torch that it supports."
        return Finding(check="devices", level="failed", message=message, fix=fix)
    return Finding(check="devices", level="ok", message="No GPU: jobs train on the CPU.")
