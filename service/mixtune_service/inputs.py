"""What a caller's spec may read, and where its `file-...` and `job:...` really are."""

import glob
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from mixtune.errors import UserError
from mixtune.runs.confinement import Confinement
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec, JobSpec, ModelSpec
from mixtune.spec.benchmarks import is_task_file
from mixtune.spec.job import stored_spec
from mixtune.spec.metrics import own_file
from mixtune.spec.synthesis import SynthesisSpec
from mixtune_service.refusals import NotFound
from mixtune_service.settings import ServiceSettings
from mixtune_service.store.records import Caller, JobRecord
from mixtune_service.store.store import Store

_FILE_ID = re.compile(r"file-[0-9A-Za-z]+")
_WRITTEN_ROWS = re.compile(r"job:([\w-]+)/synthesized/([\w-]+\.jsonl)", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SERVICE = Caller("", admin=True)

Spec = TypeVar("Spec", JobSpec, EvaluationSpec)


def parent_ids(spec: dict[str, Any]) -> list[str]:
    """The jobs whose results this spec starts from or scores. A checkpoint needs no result."""
    paths = (model.get("path") or "" for model in spec.get("models") or [spec["model"]] if model.get("step") is None)
    return [path.removeprefix("job:") for path in paths if path.startswith("job:")]


def is_upload(path: str) -> bool:
    return bool(_FILE_ID.fullmatch(path))


def _role(key: str) -> str:
    """An evaluation's models are read as a job's one model is."""
    return re.sub(r"^models\[\d+\]", "model", key)


def admit(spec: JobSpec | EvaluationSpec, caller: Caller, store: Store) -> list[str]:
    """Refuses what this caller may not read or run. Returns the ids of the uploads and jobs that the spec needs."""
    _require_no_code(spec, store.settings)
    key, judge = ("eval.judge.url", spec.eval.judge) if isinstance(spec, JobSpec) else ("judge.url", spec.judge)
    if judge:
        _confinement(store.settings).require_judge(judge.url, key)
    for index, source in enumerate(spec.sources if isinstance(spec, JobSpec) else ()):
        if source.synthesize:
            _admit_writer(source.synthesize, f"sources[{index}].synthesize", store.settings)
    needed = []
    for key, path in spec.paths().items():
        try:
            if is_upload(path):
                if not store.files.get(path, caller, key).is_folder and _role(key) == "model.path":
                    raise UserError(f"{path} is one file, and a model is a folder. Upload it as a .tar archive.")
                needed.append(path)
            elif path.startswith("job:") and _role(key) == "model.path":
                needed += _lineage(store.jobs.get(path.removeprefix("job:"), caller, key), store)
            elif (written := _WRITTEN_ROWS.fullmatch(path)) and key.startswith("sources"):
                needed.append(store.jobs.get(written[1], caller, key).id)
            else:
                require_readable(key, path, store.settings)
        except UserError as error:
            # The route exists, so an id that does not is a wrong spec and no 404.
            raise UserError(f"{key}: {error.message}", key) from None
    return needed


def _admit_writer(writer: SynthesisSpec, key: str, settings: ServiceSettings) -> None:
    if writer.url:
        _confinement(settings).require_judge(writer.url, f"{key}.url")
    elif not _HUB_ID.fullmatch(writer.model):
        _confinement(settings).require(writer.model, f"{key}.model")


def located(spec: Spec, store: Store) -> Spec:
    """An admitted spec, with storage locations in place of ids."""
    places = {}
    for key, path in spec.paths().items():
        if is_upload(path):
            places[key] = str(store.places.content(store.files.get(path, _SERVICE, key)))
        elif written := _WRITTEN_ROWS.fullmatch(path):
            places[key] = str(store.places.run(store.jobs.get(written[1], _SERVICE, key)).synthesized / written[2])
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
    if _role(key) in ("model.path", "model.tokenizer") and _HUB_ID.fullmatch(path) and not path.endswith(".model"):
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
    return Confinement((*settings.allowed_paths, *granted), private, settings.allow_code, settings.allowed_judges)


def _require_no_code(spec: JobSpec | EvaluationSpec, settings: ServiceSettings) -> None:
    if not settings.allow_code and (key := next(_code_keys(spec), None)):
        raise UserError(
            f"{key} runs your code on the cluster, which this service does not allow. "
            "The operator can set MIXTUNE_ALLOW_CODE=true.",
            key,
        )


def _code_keys(spec: JobSpec | EvaluationSpec) -> Iterator[str]:
    models: dict[str, ModelSpec]
    if isinstance(spec, JobSpec):
        models, sources = {"model": spec.model}, {f"sources[{n}]": one for n, one in enumerate(spec.sources)}
        yield from ("eval.benchmarks" for task in spec.eval.benchmarks if is_task_file(task))
    else:
        models, sources = {f"models[{n}]": one for n, one in enumerate(spec.models)}, {"data": spec.data}
    for at, model in models.items():
        yield from (f"{at}.{key}" for key in ("trust_remote_code", "factory") if getattr(model, key))
    yield from (f"{at}.metrics" for at, source in sources.items() if any(map(own_file, source.metrics or ())))


def _lineage(job: JobRecord, store: Store) -> list[str]:
    """A job, and the uploads and jobs that its result cannot be loaded without: an adapter needs its base."""
    if job.output:
        raise UserError(f"Job {job.id} was started outside the service. Name its run folder, {job.output}, instead.")
    if job.kind != "training":
        raise UserError(f"Job {job.id} is an evaluation, and has no model.")
    needed = [job.id]
    while (spec := stored_spec(job.spec)).tune.method == "lora":
        model_paths = [path for key, path in spec.paths().items() if key in ("model.path", "model.weights")]
        needed += filter(is_upload, model_paths)
        if (earlier_id := next(iter(parent_ids(job.spec)), None)) is None:
            break
        if not (earlier := store.jobs.find(earlier_id)):
            raise NotFound(f"Job {job.id} is an adapter on job {earlier_id}, which has been deleted.")
        job = earlier
        needed.append(job.id)
    return needed
