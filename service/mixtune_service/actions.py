"""What a caller can ask of a job. These only record its desired state; the reconciler acts on it."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mixtune.errors import UserError
from mixtune.spec import EvaluationSpec, JobSpec, parse_spec
from mixtune.spec.job import stored_spec
from mixtune.spec.sweep import STOP_EARLY
from mixtune_service.inputs import admit
from mixtune_service.refusals import Conflict
from mixtune_service.scheduler.limits import require_within
from mixtune_service.store.records import Caller, JobRecord, new_id
from mixtune_service.store.store import Store

log = logging.getLogger(__name__)

JUST_QUEUED = "Waiting for its turn."
_LIMITS = ("epochs", "steps", "tokens")

Changes = Mapping[str, Mapping[str, Any]]  # settings to replace, by section


def submit(
    spec: JobSpec | EvaluationSpec,
    caller: Caller,
    store: Store,
    idempotency_key: str | None,
    fine_tuning: dict[str, Any] | None = None,
) -> JobRecord:
    """A sweep makes a job for each of its runs, and this returns the first."""
    digest = hashlib.sha256(json.dumps(fine_tuning or spec.given(), sort_keys=True).encode()).hexdigest()
    common = JobRecord(
        "",
        caller.team,
        {},
        kind="training" if isinstance(spec, JobSpec) else "evaluation",
        created_by=caller.name,
        fine_tuning=fine_tuning,
        request_digest=digest,
        reason=JUST_QUEUED,
    )
    if earlier := store.jobs.repeated(replace(common, idempotency_key=idempotency_key)):
        return earlier
    if isinstance(spec, JobSpec) and spec.sweep:
        common = replace(common, sweep=new_id("sweep"), may_stop_early=spec.sweep.get(STOP_EARLY, True))
    (first, needed_ids), *others = (
        (replace(common, id=new_id("job"), spec=run.given(), sweep_values=values or None), needed_ids)
        for values, run, needed_ids in accepted_runs(spec, caller, store)
    )
    job = store.jobs.create(
        replace(first, idempotency_key=idempotency_key),
        needed_ids=needed_ids,
        metadata=(fine_tuning or {}).get("metadata"),
        max_queued=store.settings.max_queued_jobs,
        others=others,
    )
    return _logged("submit", job, caller)


def accepted_runs(
    spec: JobSpec | EvaluationSpec, caller: Caller, store: Store
) -> Iterator[tuple[dict[str, Any], JobSpec | EvaluationSpec, list[str]]]:
    """Each run's swept values, its spec, and the ids that it needs. Refuses what the team may not read or take."""
    limits = store.usage.limits(caller.team)
    runs: Sequence[tuple[dict[str, Any], JobSpec | EvaluationSpec]] = (
        spec.runs() if isinstance(spec, JobSpec) else [({}, spec)]
    )
    for values, run in runs:
        require_within(run, limits)
        yield values, run, admit(run, caller, store)


def pause(job: JobRecord, caller: Caller, store: Store) -> JobRecord:
    return _logged("pause", store.jobs.change(job.id, _paused), caller)


def cancel(job: JobRecord, caller: Caller, store: Store) -> JobRecord:
    return _logged("cancel", store.jobs.change(job.id, _cancelled), caller)


def resume(job: JobRecord, changes: Changes, caller: Caller, store: Store) -> JobRecord:
    if job.kind == "training" and changes.get("compute"):
        require_within(stored_spec(_with_changes(job.spec, changes)), store.usage.limits(job.team))
    resumed = store.jobs.requeue(job.id, lambda current: _resumed(current, changes), store.settings.max_queued_jobs)
    return _logged("resume", resumed, caller)


def _logged(action: str, job: JobRecord, caller: Caller) -> JobRecord:
    log.info("job=%s action=%s status=%s team=%s key=%r", job.id, action, job.status, caller.team, caller.name or "")
    return job


def _paused(job: JobRecord) -> JobRecord:
    if job.is_finished or job.desired_state == "cancel":
        raise Conflict(f"Job {job.id} has ended, so it cannot be paused.")
    job = replace(job, over_limit=None)  # It now waits for its owner, and no longer goes on by itself.
    if job.is_active:
        return replace(job, desired_state="pause", stop_requested=True, reason="Saving, and then pausing.")
    return replace(job, desired_state="pause", status="paused", reason=None)


def _cancelled(job: JobRecord) -> JobRecord:
    if job.status == "cancelled":
        return job
    if job.is_finished:
        raise Conflict(f"Job {job.id} has already {job.status}, so there is nothing to cancel.")
    if job.is_active:
        reason = "Saving, and then stopping for good." if job.kind == "training" else "Stopping."
        return replace(job, desired_state="cancel", stop_requested=True, reason=reason)
    return replace(job, desired_state="cancel", status="cancelled", reason=None, finished_at=time.time())


def _resumed(job: JobRecord, changes: Changes) -> JobRecord:
    if job.output:
        raise Conflict(f"Job {job.id} was started outside the service. Its own command, run again, goes on with it.")
    if job.desired_state == "cancel":
        raise Conflict(f"Job {job.id} was cancelled, which is final. Submit its spec again.")
    if job.kind == "evaluation" and (job.status == "succeeded" or any(changes.values())):
        raise Conflict(f"Job {job.id} is an evaluation, which can only be tried again as it is. Submit a new one.")
    spec = job.spec if job.kind == "evaluation" else _with_changes(job.spec, changes)
    same_hours = replace(job, spec=spec).compute.max_hours == job.compute.max_hours
    if job.status == "succeeded" and spec.get("train") == job.spec.get("train") and same_hours:
        raise Conflict(
            f"Job {job.id} has succeeded. To train it further, give a higher train.epochs, steps or tokens, "
            "or compute.max_hours if that ended it."
        )
    if job.is_active and not job.stop_requested:
        if spec != job.spec:
            raise Conflict(f"Job {job.id} is {job.status}. Pause it before you change its settings.")
        return job
    device = job.device if spec.get("compute") == job.spec.get("compute") else None
    job = replace(job, estimate=job.estimate if spec == job.spec else None)
    job = replace(job, desired_state="run", spec=spec, device=device, crashes=0, over_limit=None)
    if job.fell_behind:  # Its owner has overruled the sweep.
        job = replace(job, fell_behind=None, may_stop_early=False)
    if job.is_active:
        return replace(job, reason="Saving, and then starting again.")
    return replace(job, status="queued", reason=JUST_QUEUED, user_error=False, finished_at=None)


def _with_changes(spec: dict[str, Any], changes: Changes) -> dict[str, Any]:
    for name in changes.get("train", {}):
        if name not in _LIMITS:
            raise UserError(
                f"train.{name} cannot change on a resume; only train.epochs, steps and tokens can. For other settings, "
                "submit a new job that starts from this one with model: job:<id>.",
                f"train.{name}",
            )
    sections = {name: {**spec.get(name, {}), **settings} for name, settings in changes.items() if settings}
    changed = parse_spec({**spec, **sections}, earlier=stored_spec(spec)).given()
    for name in _LIMITS:
        before, after = spec.get("train", {}).get(name), changed.get("train", {}).get(name)
        if before and after and after < before:
            raise UserError(f"train.{name} was {before:g}. A resume can make a run longer only.", f"train.{name}")
    return changed
