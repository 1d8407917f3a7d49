"""Which of a sweep's runs prepares the data, and which copy it. Pure."""

from collections.abc import Sequence

from mixtune.spec.sweep import shaping_data
from mixtune_service.store.records import JobRecord


def has_prepared(job: JobRecord) -> bool:
    """A run names its workers only once its data is stored."""
    return job.workers is not None


def kind_of_data(job: JobRecord) -> object:
    """A resume may have changed one run's length, which its plan holds too."""
    train = job.spec.get("train", {})
    return shaping_data(job.sweep_values or {}), [train.get(key) for key in ("epochs", "steps", "tokens")]


def preparer(job: JobRecord, group: Sequence[JobRecord]) -> JobRecord | None:
    """The other run whose data this one takes, or waits for."""
    if has_prepared(job):
        return None
    alike = [one for one in group if kind_of_data(one) == kind_of_data(job)]
    candidates = [
        *filter(has_prepared, alike),
        *(one for one in alike if one.is_active and one.id != job.id and not job.is_active),
        *sorted((one for one in alike if one.status == "queued"), key=lambda one: -one.spec.get("priority", 0)),
    ]
    return candidates[0] if candidates and candidates[0].id != job.id else None
