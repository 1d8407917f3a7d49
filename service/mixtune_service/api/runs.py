"""The route by which a run that was started elsewhere shows among the jobs."""

import json

from anyio import to_thread
from fastapi import APIRouter, Request
from pydantic import ValidationError

from mixtune.client.outside import RunReceipt, RunReport
from mixtune.errors import UserError
from mixtune.spec.document import parse_document
from mixtune.spec.keys import join_key
from mixtune_service import outside_runs
from mixtune_service.api.bodies import documented_body, read_body
from mixtune_service.api.context import TheCaller, TheStore
from mixtune_service.api.events import MAX_REPORT_BYTES
from mixtune_service.api.jobs import SPEC_EXAMPLE

router = APIRouter(prefix="/v1/runs", tags=["Jobs"])

_EXAMPLE = {
    "output": "s3://bucket/runs/first",
    "began_at": 1798218000.5,
    "spec": SPEC_EXAMPLE,
    "events": [{"seq": 1, "time": 1798218000.5, "type": "status", "status": "preparing"}],
}


@router.post("", openapi_extra=documented_body(RunReport, _EXAMPLE))
async def report_run(request: Request, caller: TheCaller, store: TheStore) -> RunReceipt:
    """For `mixtune train --service`. The first report makes a job; the service starts nothing.

    `output` and `began_at`, the time of the first event, identify the run. Send the events that follow the receipt's
    `last_seq`, the summary with the last of them, and a report at least once a minute.
    """
    body = await read_body(request, MAX_REPORT_BYTES)
    job = await to_thread.run_sync(lambda: outside_runs.accept(_parse(body), caller, store))
    return RunReceipt(job_id=job.id, last_seq=job.last_seq, stop=job.stop_requested)


def _parse(body: bytes) -> RunReport:
    try:
        report = RunReport.model_validate_json(body)
    except ValidationError as error:
        finding = error.errors()[0]
        param = join_key(finding["loc"])
        raise UserError(f"{param or 'The body'}: {finding['msg']}.", param or None) from None
    # These two go into the job's row, so they must be as plain as any other body.
    parse_document(json.dumps({"output": report.output, "spec": report.spec}).encode(), yaml=False)
    return report
