"""The rows that a model wrote for a job."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from mixtune.spec.job import stored_spec
from mixtune_service.api.context import TheStore, TheTraining
from mixtune_service.api.downloads import BYTES, documented_download, file_response
from mixtune_service.refusals import Conflict, NotFound

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["Results"])


@router.get("/synthesized", response_class=StreamingResponse, responses=documented_download("JSON Lines.", BYTES))
def get_synthesized_rows(
    job: TheTraining,
    store: TheStore,
    source: Annotated[str | None, Query(description="The source's name; else the first with `synthesize`.")] = None,
) -> StreamingResponse:
    """A source's model-written rows, each with its passage. They are there before the first step."""
    for index, one in enumerate(stored_spec(job.spec).sources):
        if one.synthesize and source in (None, one.name):
            if not (file := store.places.run(job).synthesized_rows(index, one.name)).is_file():
                raise Conflict(f"The rows of {one.name} are not written yet, and job {job.id} is {job.status}.")
            return file_response(file, file.name)
    raise NotFound(f"Job {job.id} has no source{f' {source!r}' * bool(source)} with synthesize.", "source")
