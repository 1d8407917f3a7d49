"""`mixtune train`."""

import sys
from contextlib import ExitStack
from typing import Annotated, Literal

import typer

from mixtune.cli.outcome import print_outcome
from mixtune.cli.progress import ProgressDisplay
from mixtune.errors import RunError, UserError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, load_spec
from mixtune.spec.limits import MAX_BYTES
from mixtune.spec.load import spec_from_bytes
from mixtune.terminal import printable


def train(
    spec: Annotated[str, typer.Argument(help="The job spec: a YAML or JSON file, or its storage URL.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The run folder: a path, s3://... or gs://...")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.steps=5.")
    ] = None,
    resume: Annotated[
        Literal["auto", "never", "must"], typer.Option(help="Whether to go on with a run that the folder holds.")
    ] = "auto",
    service: Annotated[str | None, typer.Option(metavar="URL", help="Show this run among that service's jobs.")] = None,
    key_file: Annotated[
        str | None,
        typer.Option(help="Holds the key for --service: a path or storage URL.", show_default="MIXTUNE_API_KEY"),
    ] = None,
    report_to: Annotated[str | None, typer.Option(hidden=True)] = None,
    token_file: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run one job to its end, and print where the model is.

    It uses the Ray cluster that it finds, or an embedded one. Ctrl-C saves and stops; the same command goes on.
    """
    from mixtune_trainers.driver.signals import Signals

    signals = Signals()
    folder = RunFolder(Location(output))
    try:
        job = _read_spec(spec, overrides or [], folder.read_spec() if folder.holds_run() else None)
        from mixtune_trainers.driver import run

        with ProgressDisplay() as display, ExitStack() as stack:
            watchers = run.Watchers(display.show, lambda events: None, display.activity, display.say)
            if report_to and token_file:
                from mixtune.client.reporter import Reporter

                reporter = stack.enter_context(Reporter(report_to, Location(token_file).read_bytes().decode().strip()))
                watchers = run.Watchers(display.show, reporter.send, display.activity, display.say)
            elif service:
                from mixtune.client.outside import OutsideReporter, connect

                outside = OutsideReporter(connect(service, key_file, display.say), job, folder, display.say)
                watchers = run.Watchers(display.show, stack.enter_context(outside).send, display.activity, display.say)
            summary = run.train(job, folder, resume, watchers, signals)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(signals.exit_code) from None
    except OSError as error:
        raise RunError(str(error)) from None
    print_outcome(summary)
    if folder.report_file.exists():
        print(printable(f"The report: {folder.report_file}"), file=sys.stderr)
    print(printable(str(folder.model)))


def _read_spec(place: str, overrides: list[str], earlier: JobSpec | None) -> JobSpec:
    file = Location(place)
    if file.local is None:
        if not file.is_file():
            raise UserError(f"The spec {place} does not exist.")
        return spec_from_bytes(file.read_bytes(0, MAX_BYTES + 1), file.url, overrides, earlier=earlier)
    # A factory's module may lie beside the spec, or in the folder that the command runs in.
    sys.path += [str(file.local.parent), str(Location("."))]
    return load_spec(place, overrides, earlier=earlier)
