"""The commands that list and steer the service's jobs, and fetch their results."""

import itertools
import re
import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from mixtune.cli.export import Format, Quantized, gguf_type
from mixtune.cli.submit import JobId, Overrides
from mixtune.cli.sweeps import print_sweep
from mixtune.cli.tables import AsJson, local_time, print_json, print_table
from mixtune.client import Client, Job, JobStatus
from mixtune.errors import RunError, UserError
from mixtune.spec.keys import with_values
from mixtune.spec.load import parse_override
from mixtune.terminal import printable

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

Limit = Annotated[int, typer.Option(min=1, help="How many of the newest to show.")]


def jobs(
    job_id: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Show only this job.")] = None,
    status: Annotated[JobStatus | None, typer.Option(help="Show only jobs with this status.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List your team's jobs, with their progress and why they wait or failed."""
    with Client() as client:
        found = [client.job(job_id)] if job_id else list(itertools.islice(client.jobs(status, kind=None), limit))
    if as_json:
        print_json(found[0] if job_id else found)
        return
    rows = ((job.id, job.status, f"{job.progress:.0%}", local_time(job.created_at), _about(job)) for job in found)
    print_table(("Job", "Status", "Done", "Created", "About"), rows, if_empty="No jobs. `mixtune submit` queues one.")


def files(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List your team's uploads."""
    with Client() as client:
        found = list(itertools.islice(client.files(), limit))
    if as_json:
        print_json(found)
        return
    rows = ((file.id, decimal(file.bytes), local_time(file.created_at), file.filename) for file in found)
    print_table(("File", "Size", "Created", "Name"), rows, if_empty="No uploads.")


def logs(job_id: JobId) -> None:
    """Print a job's log."""
    with Client() as client:
        text = client.logs(job_id)
    sys.stdout.write(printable(_COLOUR.sub("", text).replace("\r\n", "\n").expandtabs()))


def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Save a job and free its workers."""
    with Client() as client:
        _print_state(client.pause(job_id), as_json)


def resume(job_id: JobId, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Go on with a paused or failed job, or train a finished one for longer.

    --set may change compute and checkpoints, and raise train.epochs, steps or tokens.
    """
    with Client() as client:
        _print_state(client.resume(job_id, with_values({}, dict(map(parse_override, overrides or [])))), as_json)


def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """End a job for good, or all that is left of a sweep."""
    with Client() as client:
        if job_id.startswith("sweep-"):
            print_sweep(client.cancel_sweep(job_id), as_json)
        else:
            _print_state(client.cancel(job_id), as_json)


def delete(ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids of jobs or uploads.")]) -> None:
    """Free the storage of finished jobs, with their models, or of uploads."""
    refusals = []
    with Client() as client:
        for one in ids:  # One that is refused, or already gone, does not keep the others.
            try:
                (client.delete_file if one.startswith("file-") else client.delete_job)(one)
                _say(f"Deleted {one}.")
            except UserError as error:
                refusals.append(error.message)
    if refusals:
        raise UserError("\n".join(dict.fromkeys(refusals)))


def download(
    job_id: JobId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new or empty folder.", show_default="./JOB")
    ] = None,
    merged: Annotated[bool, typer.Option("--merged", "--merge", help="LoRA merged into the base model.")] = False,
    step: Annotated[int | None, typer.Option(min=0, help="A checkpoint instead of the delivered model.")] = None,
    format: Format = None,
    quantize: Quantized = None,
) -> None:
    """Fetch a job's model, and print where it is."""
    gguf = gguf_type(format, quantize)
    with Client() as client:
        try:
            place = client.download(job_id, output or job_id, merged=merged, step=step, gguf=gguf, on_wait=_say)
            print(printable(str(place)))
            if gguf:
                _say(f"{place / 'README.md'} says what quantising cost, and how to run the file.")
        except OSError as error:
            raise RunError(f"Cannot write {output or job_id}: {error.strerror}. Mend that, and run it again.") from None


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _about(job: Job) -> str:
    left = f"{timedelta(seconds=round(job.eta_seconds))} left" if job.eta_seconds else None
    start = f", to start about {local_time(job.expected_start)}" if job.expected_start else ""
    place = job.queue_position and f"number {job.queue_position} in the queue{start}"
    kind = job.sweep or "evaluation" * (job.kind == "evaluation")
    return ": ".join(filter(None, [job.name, kind, place or None, job.reason or left]))


def _print_state(job: Job, as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(printable(f"Job {job.id} is {job.status}. {job.reason or ''}".strip()))
