"""What `mixtune submit --dry-run` prints."""

import sys

import typer

from mixtune.cli.tables import print_json
from mixtune.client import Inspection
from mixtune.errors import RunError
from mixtune.runs.estimate import NO_ESTIMATE
from mixtune.terminal import printable


def print_dry_run(inspection: Inspection, as_json: bool) -> None:
    if inspection.result is None:
        raise RunError(f"The dry run failed. {inspection.error}")
    plan, problems = inspection.result["plan"], inspection.result["problems"]
    failed = any(problem["level"] == "error" for problem in problems)
    if as_json:
        print_json(inspection)
    else:
        for problem in problems:
            place = "".join(f"{key} {problem[key]}: " for key in ("source", "line") if problem[key])
            print(printable(f"{problem['level'].capitalize()}: {place}{problem['message']}"), file=sys.stderr)
        if not failed:
            first = "The first run has about" if len(inspection.result["work"]) > 1 else "About"
            print(f"{first} {plan['steps']:,} steps and {plan['tokens']:,} tokens.")
            print(printable(f"Time: {inspection.estimate or NO_ESTIMATE}"))
    if failed:
        raise typer.Exit(2)
