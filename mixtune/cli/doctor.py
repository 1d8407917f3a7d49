"""`mixtune doctor`."""

import json
from typing import Annotated

import typer

from mixtune.cli.serve import Home
from mixtune.terminal import printable

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}


def doctor(
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Wait this long for two free nodes, which may be started.")
    ] = 0,
    home: Home = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check a deployment, and say how to mend what is wrong.

    Run it where the service runs, with the same MIXTUNE_* variables. It exits with 1 if a check fails.
    """
    from mixtune.doctor.examine import examine
    from mixtune_service.settings import read_settings

    findings = []
    for finding in examine(read_settings(home), wait, lambda line: typer.echo(printable(line), err=True)):
        findings.append(finding)
        if not as_json:
            level = typer.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
            typer.echo(f"{level} {finding.check:<11} {printable(finding.message)}")
            if finding.fix:
                typer.echo(f"{'':<20} {finding.fix}")
    if as_json:
        print(json.dumps({"findings": [finding.model_dump() for finding in findings]}, indent=2))
    raise typer.Exit(int(any(finding.level == "failed" for finding in findings)))
