"""mixtune's jobs, events and checkpoints, as OpenAI's objects. Pure."""

from typing import Any, Literal

from mixtune.client.objects import ApiObject, Checkpoint
from mixtune.runs.events import CheckpointEvent, EvalEvent, Event, MixEvent, NoticeEvent, StatusEvent, StepEvent
from mixtune.spec import JobSpec, SourceSpec
from mixtune.spec.job import PREFERENCE_RATES, SUPERVISED_RATES, stored_spec
from mixtune_service.store.records import JobRecord

EVENT_PREFIX = "ftevent-"

Status = Literal["validating_files", "queued", "running", "paused", "succeeded", "failed", "cancelled"]
Level = Literal["info", "warn", "error"]


class FineTuningError(ApiObject):
    code: str
    message: str
    param: str | None = None


class FineTuningJob(ApiObject):
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    id: str
    """The same as under `/v1/jobs`, where the model is downloaded."""
    model: str
    fine_tuned_model: str | None
    status: Status
    error: FineTuningError | None
    training_file: str
    validation_file: str | None
    user_provided_suffix: str | None
    seed: int
    hyperparameters: dict[str, int | float | Literal["auto"]]
    method: dict[str, Any]
    metadata: dict[str, str] | None
    organization_id: str
    """The team."""
    result_files: list[str]
    trained_tokens: int | None
    created_at: int
    finished_at: int | None
    estimated_finish: int | None


class FineTuningEvent(ApiObject):
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    id: str
    created_at: int
    level: Level
    message: str
    type: Literal["message", "metrics"]
    data: dict[str, float | int | None]


class FineTuningCheckpoint(ApiObject):
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    id: str
    created_at: int
    fine_tuned_model_checkpoint: str
    """Its name as `model` in a chat. `/v1/jobs/{id}/model?step=` downloads it."""
    fine_tuning_job_id: str
    step_number: int
    metrics: dict[str, float | None]


def client_source(spec: JobSpec) -> SourceSpec:
    """The source that OpenAI's one training file stands for."""
    return min(spec.sources, key=lambda source: (source.replay, source.weight == 0))


def base_rate(spec: JobSpec, objective: str | None) -> float:
    """What `learning_rate_multiplier` multiplies."""
    return (PREFERENCE_RATES if objective == "dpo" else SUPERVISED_RATES)[spec.tune.method]


def job_object(job: JobRecord, first_step: StepEvent | None, now: float) -> FineTuningJob:
    spec = stored_spec(job.spec)
    source = client_source(spec)
    trained = first_step.sources.get(source.name) if first_step else None
    objective = source.objective or (trained.objective if trained else None)
    hyperparameters = _hyperparameters(spec, _peak_rate(job, spec, first_step), base_rate(spec, objective))
    kind, beta = ("dpo", {"beta": source.beta}) if objective == "dpo" else ("supervised", {})
    return FineTuningJob(
        id=job.id,
        model=spec.model.path or spec.model.factory or "",
        fine_tuned_model=f"job:{job.id}" if job.status == "succeeded" else None,
        status=_status(job),
        error=FineTuningError(code="job_failed", message=job.reason or "") if job.status == "failed" else None,
        training_file=source.path,
        validation_file=source.eval_path,
        user_provided_suffix=spec.name,
        seed=spec.seed,
        hyperparameters=hyperparameters,
        method={"type": kind, kind: {"hyperparameters": {**hyperparameters, **beta}}},
        metadata=(job.fine_tuning or {}).get("metadata"),
        organization_id=job.team,
        result_files=[],
        trained_tokens=job.trained_tokens if job.is_finished else None,
        created_at=int(job.created_at),
        finished_at=int(job.finished_at) if job.finished_at else None,
        estimated_finish=None if job.eta_seconds is None else int(now + job.eta_seconds),
    )


def event_object(event: Event, source: str) -> FineTuningEvent:
    level, message, data = _described(event, source)
    return FineTuningEvent(
        id=f"{EVENT_PREFIX}{event.seq}",
        created_at=int(event.time),
        level=level,
        message=message,
        type="metrics" if data else "message",
        data=data,
    )


def checkpoint_object(checkpoint: Checkpoint, job_id: str, source: str) -> FineTuningCheckpoint:
    held_out = checkpoint.eval_losses.get(source)
    return FineTuningCheckpoint(
        id=checkpoint.id,
        created_at=int(checkpoint.created_at),
        fine_tuned_model_checkpoint=f"job:{job_id}@{checkpoint.step}",
        fine_tuning_job_id=job_id,
        step_number=checkpoint.step,
        metrics={"step": checkpoint.step, "valid_loss": held_out, "full_valid_loss": held_out},
    )


def _status(job: JobRecord) -> Status:
    if job.desired_state == "cancel":
        return "cancelled"  # at once, as OpenAI's answer to a cancel has it
    return "validating_files" if job.status == "starting" else job.status


def _peak_rate(job: JobRecord, spec: JobSpec, first_step: StepEvent | None) -> float | None:
    """None while the run has yet to choose it."""
    if first_step:
        return spec.train.learning_rate or first_step.peak_learning_rate or spec.learning_rate
    return spec.learning_rate if job.is_finished else spec.train.learning_rate


def _hyperparameters(spec: JobSpec, rate: float | None, base: float) -> dict[str, int | float | Literal["auto"]]:
    epochs = spec.train.epochs
    return {
        "batch_size": spec.train.batch_examples or "auto",
        "learning_rate_multiplier": float(f"{min(rate / base, 1e300):.12g}") if rate else "auto",
        "n_epochs": int(epochs) if epochs and epochs == int(epochs) else "auto",
    }


def _described(event: Event, source: str) -> tuple[Level, str, dict[str, float | int | None]]:
    match event:
        case StepEvent():
            data = {"step": event.step, "train_loss": event.loss, "learning_rate": event.learning_rate}
            data |= _named_metrics(event, source, "train")
            return "info", f"Step {event.step}: training loss={_loss(event.loss)}", data
        case EvalEvent():
            losses = ", ".join(f"{name}={_loss(result.loss)}" for name, result in event.sources.items())
            held_out = event.sources[source].loss if source in event.sources else None
            data = {"step": event.step, "valid_loss": held_out, "full_valid_loss": held_out}
            data |= _named_metrics(event, source, "valid")
            return "info", f"Step {event.step}: held-out loss {losses}", data
        case CheckpointEvent():
            return "info", f"Saved a checkpoint at step {event.step}", {}
        case MixEvent():
            return "info", f"Step {event.step}: the mix changed. {event.reason}", {}
        case NoticeEvent():
            return "warn" if event.level == "warning" else "info", event.message, {}
        case StatusEvent():
            message = ": ".join(filter(None, [event.status.capitalize(), event.reason]))
            return "error" if event.status == "failed" else "info", message, {}


def _named_metrics(event: StepEvent | EvalEvent, source: str, prefix: str) -> dict[str, float | None]:
    metrics = event.sources[source].metrics if source in event.sources else {}
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
