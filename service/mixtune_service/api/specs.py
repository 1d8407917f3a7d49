"""Specs as documents: checked, and turned from JSON into YAML and back, for whoever edits one."""

import io
import re
from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, SequenceNode

from mixtune.client.objects import SpecDocument, SpecProblem
from mixtune.errors import UserError
from mixtune.spec import JobSpec, parse_spec
from mixtune.spec.keys import with_values
from mixtune_service.api.bodies import MAX_YAML_BYTES, documented_body, parse_document, read_body
from mixtune_service.api.context import TheCaller, TheJob, TheStore
from mixtune_service.api.jobs import SPEC_EXAMPLE
from mixtune_service.inputs import admit
from mixtune_service.store.records import Caller
from mixtune_service.store.store import Store

router = APIRouter(tags=["Jobs"])


@router.post("/v1/specs", openapi_extra=documented_body(JobSpec, SPEC_EXAMPLE))
async def check_spec(request: Request, caller: TheCaller, store: TheStore) -> SpecDocument:
    """Checks a spec as `POST /v1/jobs` would, and starts nothing. It reads no data: an inspection does that.

    The body is JSON, or YAML with `Content-Type: application/yaml`. The answer has both, also for a spec that is wrong
    or unfinished; only a body that cannot be parsed is refused.
    """
    is_yaml = request.headers.get("content-type", "").partition(";")[0].strip().endswith("yaml")
    return await to_thread.run_sync(_checked, await read_body(request, MAX_YAML_BYTES), is_yaml, caller, store)


@router.get("/v1/jobs/{job_id}/settings")
def get_settings(job: TheJob, store: TheStore) -> SpecDocument:
    """The job's spec with every default. What the run chooses for itself is null until it has started."""
    given, run = parse_spec(job.spec), store.places.run(job)
    chosen = run.read_spec() if run.holds_run() else given
    paths = {key: path for key, path in given.paths().items() if key in chosen.paths()}
    settings = with_values(chosen.model_dump(mode="json"), paths)
    return SpecDocument(spec=settings, yaml=_as_yaml(settings), problem=None)


def _checked(body: bytes, is_yaml: bool, caller: Caller, store: Store) -> SpecDocument:
    settings = parse_document(body, is_yaml)
    if not isinstance(settings, dict):
        raise UserError("A spec is a mapping with at least the keys model and sources.")
    text = body.decode("utf-8-sig") if is_yaml else _as_yaml(settings)
    try:
        admit(parse_spec(settings), caller, store)
    except UserError as error:
        problem = SpecProblem(message=error.message, param=error.param, line=_line_of(error.param or "", text))
        return SpecDocument(spec=settings, yaml=text, problem=problem)
    return SpecDocument(spec=settings, yaml=text, problem=None)


def _as_yaml(settings: dict[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.width = MAX_YAML_BYTES
    writer.dump(settings, text)
    return text.getvalue()


def _line_of(param: str, text: str) -> int | None:
    """The line of a setting such as `sources[0].path`; for one that is missing, of the section that lacks it."""
    node, line = YAML(typ="safe", pure=True).compose(text), None
    for part in re.findall(r"[^.\[\]]+", param):
        children = {}
        if isinstance(node, MappingNode):
            children = {key.value: (key, value) for key, value in node.value}
        elif isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        if part not in children:
            break
        start, node = children[part]
        line = start.start_mark.line + 1
    return line
