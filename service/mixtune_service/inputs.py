"""What a caller's spec may read, and where its `file-...` and `job:...` really are."""

import glob
import re
from collections.abc import Iterable
from typing import Any

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec
from mixtune.spec.job import stored_spec
from mixtune_service.refusals import NotFound
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.records import Caller, JobRecord
from mixtune_service.store.store import Store

_FILE_ID = re.compile(r"file-[0-9A-Za-z]+")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SERVICE = Caller("", admin=True)


def parent_id(spec: dict[str, Any]) -> str | None:
    """The job whose result this spec starts from."""
    path: str = spec["model"].get("path") or ""
    return path.removeprefix("job:") if path.startswith("job:") else None


def admit(spec: JobSpec, caller: Caller, store: Store) -> list[str]:
    """Refuses what this caller may not read or run. Returns the ids of the uploads and jobs that the spec needs."""
    _require_no_code(spec, store.settings)
    needed = []
    for key, path in spec.paths().items():
        try:
            if _FILE_ID.fullmatch(path):
                if not store.files.get(path, caller, key).is_folder and key == "model.path":
                    raise UserError(f"{path} is one file, and a model is a folder. Upload it as a .tar archive.")
                needed.append(path)
            elif path.startswith("job:") and key == "model.path":
                needed += _lineage(store.jobs.get(path.removeprefix("job:"), caller, key), store)
            else:
                require_readable(key, path, store.settings)
        except UserError as error:
            # The route exists, so an id that does not is a wrong spec and no 404.
            raise UserError(f"{key}: {error.message}", key) from None
    return needed


def located(spec: JobSpec, store: Store) -> JobSpec:
    """An admitted spec, with storage locations in place of ids."""
    places = {}
    for key, path in spec.paths().items():
        if _FILE_ID.fullmatch(path):
            places[key] = str(store.places.content(store.files.get(path, _SERVICE, key)))
        elif path.startswith("job:"):
            places[key] = str(store.places.run(store.jobs.get(path.removeprefix("job:"), _SERVICE, key)))
    return spec.changed(places)


def confinement(needed_ids: Iterable[str], store: Store, own: Location | None = None) -> Confinement:
    """The operator's prefixes, and of the service's storage only what this spec needs."""
    granted = [] if own is None else [own]
    for needed_id in needed_ids:
        if file := store.files.find(needed_id):
            granted.append(store.places.file_folder(file))
        elif job := store.jobs.find(needed_id):
            granted.append(store.places.run(job).location)
    return _confinement(store.settings, tuple(map(str, granted)))


def require_readable(key: str, path: str, settings: ServiceSettings) -> None:
    if key in ("model.path", "model.tokenizer") and _HUB_ID.fullmatch(path) and not path.endswith(".model"):
        return
    if re.match(r"\w+://[^/]*@", path):
        raise UserError(
            "The URL holds a user name or password. Upload the file, or name a place that the cluster can read."
        )
    if "://" not in path and not path.startswith("/"):
        raise UserError(f"{path!r} is no upload's id, absolute path or URL. `mixtune submit` uploads local files.")
    if glob.has_magic(path) and ".." in path.split("/"):
        raise UserError(f"{path} has both a wildcard and '..'. Write it without '..'.")
    _confinement(settings).require(path)


def _confinement(settings: ServiceSettings, granted: tuple[str, ...] = ()) -> Confinement:
    private = (str(settings.home), str(settings.storage_location))
    return Confinement((*settings.allowed_paths, *granted), private, settings.allow_code)


def _require_no_code(spec: JobSpec, settings: ServiceSettings) -> None:
    for key in ("trust_remote_code", "factory"):
        if getattr(spec.model, key) and not settings.allow_code:
            raise UserError(
                f"model.{key} runs your code on the cluster, which this service does not allow. "
                "The operator can set MIXTUNE_ALLOW_CODE=true.",
                f"model.{key}",
            )


def _lineage(job: JobRecord, store: Store) -> list[str]:
    """A job, and the uploads and jobs that its result cannot be loaded without: an adapter needs its base."""
    if job.output:
        raise UserError(f"Job {job.id} was started outside the service. Name its run folder, {job.output}, instead.")
    needed = [job.id]
    while (spec := stored_spec(job.spec)).tune.method == "lora":
        model_paths = [path for key, path in spec.paths().items() if key in ("model.path", "model.weights")]
        needed += filter(_FILE_ID.fullmatch, model_paths)
        if not (earlier_id := parent_id(job.spec)):
            break
        if not (earlier := store.jobs.find(earlier_id)):
            raise NotFound(f"Job {job.id} is an adapter on job {earlier_id}, which has been deleted.")
        job = earlier
        needed.append(job.id)
    return needed
