"""From the models that an evaluation names to what can be loaded, and what their runs tell about the task."""

import re
from dataclasses import dataclass, replace

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.confinement import code_allowed, require_allowed
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec, ModelSpec
from mixtune.spec.evaluation import Candidate
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.store import is_prepared, load_plan
from mixtune_trainers.driver.resume import read_origin


@dataclass(frozen=True)
class Entrant:
    name: str
    model: ModelSpec
    run: RunFolder | None = None
    plan: DataPlan | None = None
    shots: int = 0

    @property
    def task(self) -> SourcePlan | None:
        """The first source that its run was meant to learn."""
        if self.plan is None:
            return None
        given = self.plan.spec.sources
        return next(
            (one for one in self.plan.sources if not given[one.index].replay and given[one.index].weight != 0), None
        )

    @property
    def system(self) -> str | None:
        """The system prompt that its run trained with."""
        if self.plan is None or self.task is None:
            return None
        return self.plan.spec.sources[self.task.index].system or self.plan.system_prompt


def entrants_of(spec: EvaluationSpec, scratch: Location) -> list[Entrant]:
    """With shots, each model that is no run comes twice. If all are runs, the first one's base is added."""
    found = [_found(one, scratch / f"{index}") for index, one in enumerate(spec.models)]
    entrants = []
    for one in found:
        entrants += [one, _with_shots(one, spec.shots)] if spec.shots and one.run is None else [one]
    if spec.shots and all(one.run for one in found) and (run := found[0].run):
        base = run.read_spec().model.model_copy(update={"new_tokens": []})
        entrants.append(_with_shots(Entrant(_name(base), base_model.pin(_permitted(base))), spec.shots))
    names = [one.name for one in entrants]
    return [
        replace(one, name=f"{one.name} ({index + 1})") if names.count(one.name) > 1 else one
        for index, one in enumerate(entrants)
    ]


def _with_shots(one: Entrant, shots: int) -> Entrant:
    return replace(one, name=f"{one.name}, {shots} shot{'s' * (shots > 1)}", shots=shots)


def _found(candidate: Candidate, scratch: Location) -> Entrant:
    model, (run, step) = candidate.model, _run_of(candidate)
    name = _name(model)
    if run is not None and base_model.service_id(str(run)):
        name = run.read_spec().name or name
    if candidate.step is not None:
        name = f"{name}@{step}"
    if step is not None:
        if run is None:
            raise UserError(f"{name} names a step, and {_name(model)} is no run folder.", "models")
        model = _exported(run, step, model, scratch)
    return Entrant(name, base_model.pin(model), run, load_plan(run) if run and is_prepared(run) else None)


def _run_of(candidate: Candidate) -> tuple[RunFolder | None, int | None]:
    """Also from the path of its `model/`, its `merged/` or a checkpoint."""
    if candidate.path is None or base_model.on_hub(candidate):
        return None, candidate.step
    place, step = Location(candidate.path), candidate.step
    require_allowed(str(place), "models")
    if place.parent.name == "checkpoints" and (named := re.fullmatch(r"step-([0-9]+)", place.name)):
        root, step = place.parent.parent, int(named[1])
    else:
        root = place.parent if place.name in ("model", "merged") and not RunFolder(place).holds_run() else place
    if not RunFolder(root).holds_run():
        return None, candidate.step
    require_allowed(str(root), "models")
    return RunFolder(root), step


def _exported(run: RunFolder, step: int, model: ModelSpec, output: Location) -> ModelSpec:
    from mixtune_trainers.export.export import export_run

    if (owner := base_model.service_id(str(run)) or "").startswith("file-"):  # Its manifest could name any file.
        raise UserError(f"{owner} is an upload, and the service exports only its own jobs' checkpoints.", "models")
    base, origin = _permitted(run.read_spec().model), read_origin(run)
    if origin is not None and origin.model_fingerprint != base_model.fingerprint(base):
        raise UserError(f"{_name(base)} has changed since the run trained on it, so its checkpoints do not fit.")
    export_run(run, step, output, merge=False)
    trusted = model.trust_remote_code or base.trust_remote_code
    return model.model_copy(update={"path": str(output), "factory": base.factory, "trust_remote_code": trusted})


def _permitted(model: ModelSpec) -> ModelSpec:
    if (model.factory or model.trust_remote_code) and not code_allowed():
        raise UserError("The run's model brings code, which this service does not allow.", "models")
    return model


def _name(model: ModelSpec) -> str:
    path = model.path or model.weights or ""
    return base_model.service_id(path) or path + (f"@{model.revision[:12]}" if model.revision else "")
