"""`mixtune synthesize`."""

import sys
from typing import Annotated

import typer

from mixtune.cli.progress import ProgressDisplay
from mixtune.errors import RunError
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import load_spec
from mixtune.terminal import printable


def synthesize(
    spec: Annotated[str, typer.Argument(help="The job spec: a YAML or JSON file.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The run folder that `mixtune train` will be given.")],
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as seed=1.")
    ] = None,
) -> None:
    """Write the rows of the sources that have `synthesize`, and print their files, to read or edit before training."""
    job = load_spec(spec, overrides or [])
    from mixtune_trainers.synthesis.ahead import write_ahead

    try:
        with ProgressDisplay() as display:
            written = list(write_ahead(job, RunFolder(Location(output)), display.activity))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on with what is not written yet.", file=sys.stderr)
        raise typer.Exit(130) from None
    except OSError as error:
        raise RunError(str(error)) from None
    for file, remarks in written:
        for remark in remarks:
            print(printable(str(remark)), file=sys.stderr)
        print(printable(file))
