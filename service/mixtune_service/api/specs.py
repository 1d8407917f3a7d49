"""Specs as documents: checked, and turned from JSON into YAML and back, for whoever edits one."""

from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from mixtune.client.objects import SpecDocument, SpecProblem
from mixtune.errors import UserError
from mixtune.spec import JobSpec, parse_spec
from mixtune.spec.document import parse_document
from mixtune.spec.job import stored_spec
from mixtune.spec.keys import with_values
from mixtune.spec.limits import MAX_BYTES
from mixtune_service.api.bodies import Document, documented_body, read_body, validated
from mixtune_service.api.context import TheCaller, TheStore, TheTraining
from mixtune_service.api.jobs import SPEC_EXAMPLE
from mixtune_service.inputs import admit
from mixtune_service.refusals import TooLarge
from mixtune_service.spec_text import as_yaml, lines_of, rewritten
from mixtune_service.store.records import Caller
from mixtune_service.store.store import Store

router = APIRouter(tags=["Jobs"])

_MAX_EDITED_BYTES = 64 << 10  # an edit parses its text five times, for each key that is pressed


class SpecEdit(BaseModel):
    """A spec's text, and what it should say."""

    model_config = ConfigDict(extra="forbid")

    yaml: str
    spec: dict[str, Any] = Field(description="The whole spec, which may be wrong or unfinished.")


@router.post("/v1/specs", openapi_extra=documented_body(JobSpec, SPEC_EXAMPLE))
async def check_spec(request: Request, caller: TheCaller, store: TheStore) -> SpecDocument:
    """Checks a spec as `POST /v1/jobs` would, and starts nothing. It reads no data: an inspection does that.

    The body is JSON, or YAML with `Content-Type: application/yaml`. The answer has both, also for a spec that is wrong
    or unfinished; only a body that cannot be parsed is refused.
    """
    is_yaml = request.headers.get("content-type", "").partition(";")[0].strip().endswith("yaml")
    return await to_thread.run_sync(_checked, await read_body(request, MAX_BYTES), is_yaml, caller, store)


@router.post("/v1/specs/edits", openapi_extra=documented_body(SpecEdit, {"yaml": "# A try\n", "spec": SPEC_EXAMPLE}))
def edit_spec(body: Document, caller: TheCaller, store: TheStore) -> SpecDocument:
    """Writes `spec` into the text `yaml`, whose comments and layout stay, and checks it as `POST /v1/specs` does."""
    edit = validated(SpecEdit, body, "is not a field; there are yaml and spec.")
    _settings(_within_limit(edit.yaml), is_yaml=True)
    return _checked(_within_limit(rewritten(edit.yaml, edit.spec)), True, caller, store)


@router.get("/v1/jobs/{job_id}/settings")
def get_settings(job: TheTraining, store: TheStore) -> SpecDocument:
    """The job's spec with every default. What the run chooses for itself is null until it has started."""
    given, run = stored_spec(job.spec), store.places.run(job)
    chosen = run.read_spec() if run.holds_run() else given
    paths = {key: path for key, path in given.paths().items() if key in chosen.paths()}
    settings = with_values(chosen.model_dump(mode="json"), paths)
    return SpecDocument(spec=settings, yaml=as_yaml(settings), problem=None)


def _within_limit(text: str) -> bytes:
    if len(content := text.encode()) > _MAX_EDITED_BYTES:
        raise TooLarge(f"A spec of more than {_MAX_EDITED_BYTES >> 10} KiB can be changed only in its YAML.")
    return content


def _settings(body: bytes, is_yaml: bool) -> dict[str, Any]:
    settings = parse_document(body, yaml=is_yaml)
    if not isinstance(settings, dict | None):
        raise UserError("A spec is a mapping with at least the keys model and sources.")
    return settings or {}


def _checked(body: bytes, is_yaml: bool, caller: Caller, store: Store) -> SpecDocument:
    settings = _settings(body, is_yaml)
    text = body.decode("utf-8-sig") if is_yaml else as_yaml(settings)
    try:
        for _, run in parse_spec(settings).runs():
            admit(run, caller, store)
    except UserError as error:
        lines = lines_of((part.param or "" for part in error.parts), text)
        problems = [
            SpecProblem(message=part.message, param=part.param, line=line)
            for part, line in zip(error.parts, lines, strict=True)
        ]
        whole = SpecProblem(message=error.message, param=error.param, line=lines[0])
        return SpecDocument(spec=settings, yaml=text, problem=whole, problems=problems)
    return SpecDocument(spec=settings, yaml=text, problem=None)
