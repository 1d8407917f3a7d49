"""What a folder's content means for a command: a new run, one to go on with, one that is done, or a refusal."""

from dataclasses import dataclass
from typing import Literal

from mixtune.errors import UserError
from mixtune.runs import base_model, written
from mixtune.runs.folder import RunFolder
from mixtune.runs.model_files import ADAPTER_CONFIG, CONFIG
from mixtune.runs.storage import Location
from mixtune.runs.summary import Summary
from mixtune.spec import ExportSpec, JobSpec
from mixtune_data.prepare import DataPlan, check_unchanged
from mixtune_trainers.driver.resume import Origin, continued, read_origin
from mixtune_trainers.training.selection import saved_states, trained_steps
from mixtune_trainers.training.state import TrainerState, limits_of

Resume = Literal["auto", "never", "must"]


@dataclass(frozen=True)
class Start:
    spec: JobSpec
    """With its model pinned."""
    origin: Origin
    new: bool
    """Nothing in the folder is of use."""
    finished: Summary | None = None
    """Set if nothing is left to do."""
    plan: DataPlan | None = None
    """Of a run that goes on, with its data checked."""


def check_folder(folder: RunFolder, resume: Resume) -> None:
    """The refusals that need no claim on the folder."""
    if folder.location.is_file():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    if foreign := folder.foreign_files():
        if folder.is_ours():
            raise written.in_the_way(folder.location, foreign)
        raise UserError(
            f"{folder} is no run folder, and a run would overwrite its {', '.join(foreign)}. Choose another --output."
        )
    if resume == "never" and folder.holds_run():
        raise UserError(f"{folder} already holds a run, and --resume is never. Choose another --output.")
    if resume == "must" and not folder.checkpoints.children():
        raise UserError(f"{folder} holds no checkpoint, and --resume is must. Check the path, or use --resume auto.")


def decide(given: JobSpec, folder: RunFolder) -> Start:
    """Reads the folder, and writes nothing."""
    start = _decided(given, folder)
    if not start.finished:  # Now, and not after hours of training.
        export = start.spec.export
        models = ("model", "merged") if export.merge and start.spec.tune.method == "lora" else ("model",)
        outputs = [f"{part}/{name}" for part in models for name in written.MODEL_FILES]
        outputs += [f"{folder.gguf.name}/{name}" for name in written.GGUF_FILES if export.gguf]
        written.files_of(folder).require_free([*outputs, *written.REPORT, *(written.DATA if start.new else ())])
    return start


def _decided(given: JobSpec, folder: RunFolder) -> Start:
    origin = read_origin(folder)
    if origin is None or not folder.holds_run():
        return _new(given)
    states, summary = saved_states(folder), folder.read_summary()
    succeeded = summary if summary and summary.status == "succeeded" else None
    if steps := trained_steps(states):
        return _continued(given, folder, origin, states[steps[0]], succeeded)
    if succeeded:
        start = _continued(given, folder, origin, TrainerState(stop_reason=succeeded.stop_reason), succeeded)
        if not start.finished:
            raise UserError(f"The checkpoints of {folder} are gone. To train on, name it as the model of a new run.")
        return start
    try:
        return _continued(given, folder, origin, TrainerState(), None)
    except UserError:
        return _new(given)  # No step was ever saved, so a mended spec loses nothing.


def _new(given: JobSpec) -> Start:
    spec = given.model_copy(update={"model": base_model.pin(given.model)})
    return Start(spec, Origin(given=given.given(), model_fingerprint=base_model.fingerprint(spec.model)), new=True)


def _continued(given: JobSpec, folder: RunFolder, origin: Origin, state: TrainerState, done: Summary | None) -> Start:
    stored = folder.read_spec()
    spec = continued(given, stored, origin, state)
    spec = spec.model_copy(update={"model": base_model.pin(spec.model)})
    if base_model.fingerprint(spec.model) != origin.model_fingerprint:
        raise UserError(
            f"{spec.model.path or spec.model.weights} is not the model that the run in {folder} started from "
            f"({stored.model.path or stored.model.weights}, as it was then). Name it, or choose another --output.",
            "model",
        )
    plan = check_unchanged(spec, folder)
    other_hours = state.stop_reason == "max_hours" and spec.compute.max_hours != stored.compute.max_hours
    same_length = limits_of(spec) == limits_of(stored) and not other_hours
    delivered = done is not None and _is_delivered(spec.export, folder, done)
    return Start(spec, origin, new=False, finished=done if delivered and same_length else None, plan=plan)


def _is_delivered(export: ExportSpec, folder: RunFolder, done: Summary) -> bool:
    lacks_merged = export.merge and (folder.model / ADAPTER_CONFIG).exists() and not _holds_model(folder.merged)
    gguf = done.gguf.quantize if done.gguf and (folder.gguf / done.gguf.file).exists() else None
    lacks_push = export.hub and not (done.hub and done.hub.repo == export.hub.repo)
    return _holds_model(folder.model) and export.gguf in (None, gguf) and not (lacks_merged or lacks_push)


def _holds_model(place: Location) -> bool:
    return (place / CONFIG).exists() or (place / ADAPTER_CONFIG).exists()
