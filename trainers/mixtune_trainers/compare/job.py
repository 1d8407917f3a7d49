"""An evaluation as a job of the service. Its folder gets events, like a run's, and at last the result."""

import functools
import math
import time

from mixtune.client.reporter import Reporter
from mixtune.cluster.capacity import Need
from mixtune.cluster.connection import RayConnection
from mixtune.errors import UserError
from mixtune.runs.claim import claimed
from mixtune.runs.evaluation import PREDICTIONS_FILE, RESULT_FILE, AnsweredRow
from mixtune.runs.event_log import EventLog
from mixtune.runs.events import StatusEvent
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import EvaluationSpec

_NEWS_SECONDS = 5


def run_job(spec: EvaluationSpec, output: Location, report_to: str, token_file: str) -> None:
    """The claim, which is renewed meanwhile, tells the service that this driver is alive."""
    need = Need("gpu" if spec.compute.device == "gpu" else "cpu", spec.compute.accelerator)
    with RayConnection(1) as connection, claimed(RunFolder(output), print, lambda: None):
        from mixtune_trainers.compare.on_device import on_device

        connection.connect()
        on_device(functools.partial(evaluate_into, spec, output, report_to, token_file), need)
    print("The result is stored.")


def evaluate_into(spec: EvaluationSpec, output: Location, report_to: str, token_file: str) -> None:
    from mixtune_trainers.compare.evaluate import evaluate

    token, said_at = Location(token_file).read_bytes().decode().strip(), -math.inf
    scratch = output / "scratch"  # Here, since the job may read no other place that it can write to.
    with Reporter(report_to, token) as reporter, EventLog(RunFolder(output), reporter.send) as log:

        def say(news: str) -> None:
            nonlocal said_at
            if time.monotonic() >= said_at + _NEWS_SECONDS:
                said_at = time.monotonic()
                log.append(StatusEvent(status="running", reason=f"{news}."))

        try:
            scratch.delete()
            result, rows = evaluate(spec, scratch, say)
            (output / PREDICTIONS_FILE).write_bytes(AnsweredRow.lines(rows))
            (output / RESULT_FILE).write_bytes(result.model_dump_json(indent=1).encode())
            log.append(StatusEvent(status="succeeded"))
        except Exception as error:
            log.append(StatusEvent(status="failed", reason=str(error), user_error=isinstance(error, UserError)))
            raise
        finally:
            log.flush()
            scratch.delete()
