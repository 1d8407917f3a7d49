"""The names that `model` can have in a chat, and which weights and which prompt each stands for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mixtune.cluster.capacity import Need
from mixtune.runs import base_model
from mixtune.runs.chat import Served, Weights
from mixtune.runs.checkpoints import list_checkpoints
from mixtune.runs.model_files import ADAPTER_CONFIG, read_json
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, ModelSpec
from mixtune_service.inputs import confinement, parent_ids
from mixtune_service.refusals import Conflict, NotFound
from mixtune_service.store.records import Caller, JobRecord
from mixtune_service.store.store import Store

_OF_JOB = re.compile(r"job:([\w-]{1,64})(?:@([0-9]{1,15}))?", re.ASCII)
# With any of these, an adapter is more than a term beside each layer's output.
_MORE_THAN_LORA = ("use_dora", "trainable_token_indices", "target_parameters", "modules_to_save")


class ModelNotFound(NotFound):
    code = "model_not_found"


@dataclass(frozen=True)
class Named:
    """A job's result if `step` is None, and what it started from if `step` is 0."""

    job: JobRecord
    step: int | None = None
    as_published: bool = False
    """The job's base with its own template, and nothing of the job's."""

    @property
    def name(self) -> str:
        if self.as_published:
            return str(self.job.spec["model"].get("path"))
        return f"job:{self.job.id}" + ("" if self.step is None else f"@{self.step}")


@dataclass(frozen=True)
class Target:
    team: str
    need: Need
    weights: Weights
    served: Served


def look_up(name: str, caller: Caller, store: Store) -> Named:
    if parts := _OF_JOB.fullmatch(name):
        job = store.jobs.find(parts[1])
        if job and caller.sees(job.team) and job.kind == "training":
            return _present(Named(job, None if parts[2] is None else int(parts[2])), store)
    else:
        for job in _jobs(caller, store):
            if (named := Named(job, 0, as_published=True)).name == name and _has_base(job, store):
                return named
    raise ModelNotFound(
        f"There is no model {name[:200]!r}. Name a job's result as job:<id>, or another model that /v1/models lists.",
        "model",
    )


def names_of(job: JobRecord, store: Store) -> list[Named]:
    """Its result, its checkpoints from the newest, and its base."""
    if job.output:
        return []
    steps = [manifest.step for manifest in reversed(list_checkpoints(store.places.run(job))) if manifest.step]
    names = [*([Named(job)] if job.status == "succeeded" else []), *(Named(job, step) for step in steps)]
    if _has_base(job, store):
        is_published = job.spec["model"].get("path") and not parent_ids(job.spec)
        names += [Named(job, 0), *([Named(job, 0, as_published=True)] if is_published else [])]
    return names


def target_of(named: Named, export: Location | None, store: Store) -> Target:
    """`export` is the folder that a download would give; None for a base."""
    job, run = named.job, store.places.run(named.job)
    if named.as_published:
        published: dict[str, object] = {"chat_template": None, "template_args": {}, "new_tokens": []}
        model = _run_spec(job, store).model.model_copy(update=published)
        weights, served = Weights(model=_weights_only(model)), Served(model=model)
    else:
        weights, served = _result(job, export, store) if export else _start(job, store)
    allowed = confinement(store.jobs.needed_ids(job), store, own=store.places.job_folder(job))
    own = {"run": None if named.as_published else str(run), "environment": allowed.as_environment()}
    need = Need(job.device or "cpu", job.spec.get("compute", {}).get("accelerator"))
    return Target(job.team, need, weights, served.model_copy(update=own))


def _present(named: Named, store: Store) -> Named:
    job = named.job
    if named.step is None and job.status == "succeeded" and not job.output:
        return named
    if named in (names := names_of(job, store)):
        return named
    if job.output:
        raise Conflict(f"Job {job.id} was started outside the service. Try it with `mixtune chat {job.output}`.")
    lack = f"is {job.status}, so it has no result" if named.step is None else f"has no model at step {named.step}"
    others = f" It has {', '.join(one.name for one in names[:8] if not one.as_published)}." if names else ""
    raise ModelNotFound(f"Job {job.id} {lack}.{others}", "model")


def _jobs(caller: Caller, store: Store) -> Iterator[JobRecord]:
    """Of the caller's own team, even for an admin: a base model is loaded with a team's secrets."""
    page = store.jobs.page(Caller(caller.team), limit=100)
    yield from page.items
    while page.has_more:
        page = store.jobs.page(Caller(caller.team), limit=1000, after=page.items[-1].id)
        yield from page.items


def _has_base(job: JobRecord, store: Store) -> bool:
    """Whether the run got as far as pinning one, and an upload or job that holds it has not been deleted since."""
    run = store.places.run(job)
    if job.output or not run.holds_run():
        return False
    model = run.read_spec().model
    return base_model.on_hub(model) or Location(model.weights or model.path or "").exists()


def _run_spec(job: JobRecord, store: Store) -> JobSpec:
    try:
        return store.places.run(job).read_spec()
    except FileNotFoundError:
        raise Conflict(f"Job {job.id}'s run is gone from the storage. Restore its folder, or rerun the job.") from None


def _start(job: JobRecord, store: Store) -> tuple[Weights, Served]:
    spec = _run_spec(job, store)
    earlier = next(filter(None, map(store.jobs.find, parent_ids(job.spec))), None)
    if earlier and not spec.model.new_tokens:
        weights, served = _result(earlier, store.places.run(earlier).model, store)
    else:
        weights = Weights(model=_weights_only(spec.model), version=earlier.submission_id if earlier else "")
        served = Served(model=spec.model)
    return weights.model_copy(update={"four_bit": weights.four_bit or spec.tune.quantize == "4bit"}), served


def _result(job: JobRecord, export: Location, store: Store) -> tuple[Weights, Served]:
    spec = _run_spec(job, store)
    model = ModelSpec(path=str(export), trust_remote_code=spec.model.trust_remote_code, factory=spec.model.factory)
    served = Served(model=model, version=job.submission_id)
    adapter = read_json(export / ADAPTER_CONFIG) if (export / ADAPTER_CONFIG).exists() else None
    is_plain = adapter is not None and not any(map(adapter.get, _MORE_THAN_LORA)) and not spec.tune.also_train
    if is_plain and _has_base(job, store):
        return _start(job, store)[0], served.model_copy(update={"is_adapter": True})
    four_bit = adapter is not None and spec.tune.quantize == "4bit"
    return Weights(model=model, four_bit=four_bit, version=job.submission_id), served


def _weights_only(model: ModelSpec) -> ModelSpec:
    """So that jobs which differ only in their prompts share a replica. New tokens' rows follow from the tokenizer."""
    prompt: dict[str, object] = {"tokenizer": None, "chat_template": None, "template_args": {}}
    return model if model.new_tokens else model.model_copy(update=prompt)
