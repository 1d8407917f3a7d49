"""The command line. Commands import Ray and torch only when they run, so that `--help` is instant."""

import io
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from mixtune import __version__
from mixtune.cli import (
    chat,
    doctor,
    eval,
    export,
    inspect,
    jobs,
    keys,
    secrets,
    serve,
    submit,
    sweeps,
    synthesize,
    train,
    usage,
    webhooks,
)
from mixtune.errors import RunError, UserError
from mixtune.terminal import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train.train)
app.command()(inspect.inspect)
app.command()(synthesize.synthesize)
app.command("eval")(eval.evaluate)
app.command("eval-job", hidden=True)(eval.evaluate_on_cluster)
app.command()(export.export)
app.command()(export.push)
app.command()(chat.chat)
app.command(rich_help_panel="With a service")(serve.serve)
app.command(rich_help_panel="With a service")(submit.submit)
app.command(rich_help_panel="With a service")(jobs.jobs)
app.command(rich_help_panel="With a service")(submit.watch)
app.command(rich_help_panel="With a service")(sweeps.sweep)
app.command(rich_help_panel="With a service")(jobs.logs)
app.command(rich_help_panel="With a service")(jobs.pause)
app.command(rich_help_panel="With a service")(jobs.resume)
app.command(rich_help_panel="With a service")(jobs.cancel)
app.command(rich_help_panel="With a service")(jobs.download)
app.command(rich_help_panel="With a service")(jobs.files)
app.command(rich_help_panel="With a service")(jobs.delete)
app.command(rich_help_panel="With a service")(doctor.doctor)
app.command(rich_help_panel="With a service")(usage.usage)
app.add_typer(usage.limits, name="limits", rich_help_panel="With a service")
app.add_typer(webhooks.app, name="webhooks", rich_help_panel="With a service")
app.add_typer(secrets.app, name="secrets", rich_help_panel="With a service")
app.add_typer(keys.app, name="keys", rich_help_panel="With a service")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Teach an open language model your data without wrecking what it already knew."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does, for a name that the locale cannot show.
    try:
        app(prog_name="mixtune")
    except (UserError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except ModuleNotFoundError:
        if find_spec("mixtune_trainers"):
            raise
        print(
            "Error: This command does its work on this machine, and mixtune-client only talks to a service. "
            "Use `mixtune submit`, or `pip uninstall mixtune-client` and install mixtune itself.",
            file=sys.stderr,
        )
        sys.exit(2)
