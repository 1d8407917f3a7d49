"""`mixtune sweep`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from mixtune.cli.tables import AsJson, print_json, print_table
from mixtune.client import Client, ServiceError, Sweep
from mixtune.client.team_objects import SweepRun
from mixtune.errors import RunError
from mixtune.spec.metrics import heading, shown
from mixtune.spec.sweep import label
from mixtune.terminal import printable

_POLL_SECONDS = 3
_AWAY_SECONDS = 900


def sweep(
    sweep_id: Annotated[str, typer.Argument(metavar="SWEEP", help="The id that `mixtune submit` printed.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait until every run has ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rank a sweep's runs by what they learned within the budget."""
    with Client() as client:
        if follow:
            follow_sweep(client, sweep_id, as_json=as_json)
        else:
            print_sweep(client.sweep(sweep_id), as_json)


def follow_sweep(client: Client, sweep_id: str, *, as_json: bool) -> None:
    """Returns only if a run has succeeded."""
    found, heard = client.sweep(sweep_id), time.monotonic()
    told: dict[str, str] = {}
    try:
        while not found.at_rest:
            for run in (run for run in found.runs if told.get(run.job_id) != _state(run)):
                told[run.job_id] = _state(run)
                print(printable(f"{label(run.values)}: {_state(run)}"), file=sys.stderr)
            time.sleep(_POLL_SECONDS)
            with suppress(*[ServiceError] * (time.monotonic() < heard + _AWAY_SECONDS)):
                found, heard = client.sweep(sweep_id), time.monotonic()
    except KeyboardInterrupt:
        print(f"The sweep goes on. `mixtune sweep {sweep_id} --follow` follows it again.", file=sys.stderr)
        raise typer.Exit(130) from None
    print_sweep(found, as_json)
    if not any(run.status == "succeeded" for run in found.runs):
        raise RunError(f"No run of {sweep_id} has succeeded.")


def print_sweep(found: Sweep, as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    by_metric = found.measure != "loss_change"
    rows = (
        (
            run.job_id,
            _state(run),
            *["-" if run.score is None else shown(found.measure, run.score)] * by_metric,
            "-" if run.loss_change is None else f"{run.loss_change:+.2%}",
            label(run.values),
            _remark(run, found),
        )
        for run in found.runs
    )
    print_table(
        ("Job", "Status", *[heading(found.measure)] * by_metric, "Held-out loss", "Settings", "About"),
        rows,
        if_empty="",
    )
    print(printable(found.verdict), file=sys.stderr)


def _state(run: SweepRun) -> str:
    return "stopped early" if run.stopped_early else run.status


def _remark(run: SweepRun, found: Sweep) -> str:
    if run.job_id == found.leader or run.tied:
        return "within the noise of the best" if run.tied else "best"
    return "" if run.stopped_early else run.reason or ""
