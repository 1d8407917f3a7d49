"""Going on from a job's model."""

from fastapi import APIRouter

from mixtune.client.objects import SpecDocument
from mixtune_service.api.context import TheStore, TheTraining
from mixtune_service.further import further_settings
from mixtune_service.refusals import Conflict
from mixtune_service.spec_text import as_yaml

router = APIRouter(tags=["Jobs"])


@router.get("/v1/jobs/{job_id}/further")
def get_further_spec(job: TheTraining, store: TheStore) -> SpecDocument:
    """A spec that starts from this job's model, and lacks only the new data. It starts nothing.

    This job's sources are in it with `weight: 0`, so the new job's report shows whether their task was kept.
    """
    if job.output or job.status != "succeeded":
        why = "was started outside the service" if job.output else f"is {job.status}"
        raise Conflict(f"Job {job.id} {why}, so the service has no model of it to start from.")
    settings, gone = further_settings(job, store)
    notes = ["A source with weight: 0 is only evaluated.", "Remove that line to train on it again."]
    notes += [f"The source {name!r} is left out, because its upload has been deleted." for name in gone]
    return SpecDocument(spec=settings, yaml="".join(f"# {note}\n" for note in notes) + as_yaml(settings), problem=None)
