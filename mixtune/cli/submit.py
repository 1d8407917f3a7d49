"""`mixtune submit` and `mixtune watch`."""

import json
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from mixtune.cli.dry_run import print_dry_run
from mixtune.cli.eval_view import show_evaluation
from mixtune.cli.outcome import print_outcome
from mixtune.cli.progress import ProgressDisplay
from mixtune.cli.sweeps import follow_sweep
from mixtune.cli.tables import AsJson, print_json
from mixtune.client import Client, Job
from mixtune.errors import RunError, UserError
from mixtune.spec import load_spec
from mixtune.terminal import printable

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as compute.workers=2.")
]


def submit(
    spec: Annotated[str, typer.Argument(help="The job spec: a YAML or JSON file.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show progress until the job ends.")] = False,
    overrides: Overrides = None,
    upload: Annotated[bool, typer.Option(help="Without uploading, the cluster reads the paths itself.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Queue nothing; print its time and cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload the local files that a spec names, queue its job, and print the id of the job, or of the sweep.

    MIXTUNE_URL says where the service is, and MIXTUNE_API_KEY holds your key.
    """
    with Client() as client:
        if dry_run:
            print_dry_run(client.dry_run(load_spec(spec, overrides or []), upload=upload), as_json)
            return
        job = client.submit(load_spec(spec, overrides or []), upload=upload)
        if as_json:
            print_json(job)
        else:
            print(job.sweep or job.id)
        sys.stdout.flush()
        if follow and job.sweep:
            follow_sweep(client, job.sweep, as_json=False)
        elif follow:
            _conclude(client, follow_job(client, job.id, as_json=False))


def watch(
    job_id: JobId, as_json: Annotated[bool, typer.Option("--json", help="Print an event a line.")] = False
) -> None:
    """Show a job's progress until it ends or is paused. Ctrl-C leaves the job running."""
    with Client() as client:
        _conclude(client, follow_job(client, job_id, as_json=as_json), as_json=as_json)


def follow_job(client: Client, job_id: str, *, as_json: bool) -> Job:
    """Returns only if it succeeds."""
    display = ProgressDisplay()
    try:
        with nullcontext() if as_json else display:
            for event in client.follow(job_id, on_wait=display.say):
                if as_json:
                    print(json.dumps(json.loads(event.model_dump_json())), flush=True)  # In ASCII, so no escape is raw.
                else:
                    display.show(event)
    except KeyboardInterrupt:
        print(f"The job goes on. `mixtune watch {job_id}` follows it again.", file=sys.stderr)
        raise typer.Exit(130) from None
    job = client.job(job_id)
    if job.status == "failed":
        raise (UserError if job.user_error else RunError)(f"Job {job.id} failed. {printable(job.reason or '')}")
    if job.status != "succeeded":
        advice = f" `mixtune resume {job.id}` goes on with it." if job.status == "paused" and not job.output else ""
        why = f" {printable(job.reason)}" if job.reason and not job.output else ""
        print(f"Job {job.id} is {job.status}.{why}{advice}", file=sys.stderr)
        raise typer.Exit(143)
    return job


def _conclude(client: Client, job: Job, *, as_json: bool = False) -> None:
    if job.kind == "evaluation":
        show_evaluation(client.evaluation_result(job.id), stderr=as_json)
        return
    print_outcome(client.summary(job.id))
    where = f"The model is in {printable(job.output)}/model" if job.output else None
    print(where or f"Get the model with: mixtune download {job.id}", file=sys.stderr)
