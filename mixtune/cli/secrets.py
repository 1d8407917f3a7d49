"""`mixtune secrets`."""

import getpass
import sys
from typing import Annotated

import typer

from mixtune.cli.tables import AsJson, local_time, print_json, print_table
from mixtune.client import Client
from mixtune.errors import UserError
from mixtune.runs.team_secrets import PROVIDER_OF, SecretName

app = typer.Typer(no_args_is_help=True, help="Set your team's Hub token and tracker keys. They are never shown again.")

Name = Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(PROVIDER_OF)}.")]
_SOURCES = {"team": "your team's", "operator": "the operator's", None: "none"}


@app.command("list")
def list_secrets(as_json: AsJson = False) -> None:
    """Show which secrets your team's jobs get, without their values."""
    with Client() as client:
        found = client.secrets()
    if as_json:
        print_json(found)
        return
    rows = (
        (one.name, _SOURCES[one.source], local_time(one.updated_at) if one.updated_at else "", one.updated_by or "")
        for one in found
    )
    print_table(("Secret", "Jobs get", "Set", "By"), rows, if_empty="")


@app.command("set", context_settings={"allow_extra_args": True})
def set_secret(context: typer.Context, name: Name) -> None:
    """Store a secret. It is asked for, or read from a pipe, so that it stays out of the shell's history."""
    if context.args or "=" in name:
        raise UserError(
            "Give only the name. The value is asked for, or read from a pipe: ... | mixtune secrets set NAME"
        )
    known = _known(name)
    value = getpass.getpass(f"{known}: ") if sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    with Client() as client:
        client.set_secret(known, value)
    print(f"Stored {known}. A job has it from its next start.", file=sys.stderr)


@app.command("delete")
def delete_secret(name: Name) -> None:
    """Remove your team's secret."""
    with Client() as client:
        client.delete_secret(_known(name))
    print(f"Deleted {name}.", file=sys.stderr)


def _known(name: str) -> SecretName:
    if name not in PROVIDER_OF:  # It is not repeated, since it may be the secret itself.
        raise UserError(f"A secret's name is one of {', '.join(PROVIDER_OF)}.")
    return name
