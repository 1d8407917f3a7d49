"""`mixtune keys`. These open the service's database themselves: making keys is the operator's right, not a caller's."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixtune.cli.serve import Home
from mixtune.cli.tables import AsJson, local_time, print_json, print_table

if TYPE_CHECKING:
    from mixtune_service.store.keys import Keys
    from mixtune_service.store.records import KeyRecord

app = typer.Typer(no_args_is_help=True, help="Make and revoke API keys. Run it with the service's settings.")


@app.command()
def create(
    team: Annotated[str, typer.Option(help="The key sees this team's files and jobs.")] = "default",
    name: Annotated[str | None, typer.Option(help="Whose it is; shown on its jobs.", show_default="the team")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="The key sees every team.")] = False,
    home: Home = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it. From then on, every request needs one."""
    with _keys(home) as keys:
        key, secret = keys.create(team, name, admin=admin)
    print(f"Made {key.id} for team {key.team}. It is shown only now; its user sets MIXTUNE_API_KEY.", file=sys.stderr)
    if as_json:
        print_json({**_shown(key), "key": secret})
    else:
        print(secret)


@app.command("list")
def list_keys(home: Home = None, as_json: AsJson = False) -> None:
    """List the keys, without their secrets."""
    with _keys(home) as keys:
        found = keys.all()
    if as_json:
        print_json(list(map(_shown, found)))
        return
    rows = (
        (
            key.id,
            key.team,
            "revoked" if key.revoked_at else "admin" if key.admin else "team",
            local_time(key.created_at),
            key.name,
        )
        for key in found
    )
    print_table(("Key", "Team", "Access", "Created", "Name"), rows, if_empty="No key has been made yet.")


@app.command()
def revoke(key_id: Annotated[str, typer.Argument(help="From `mixtune keys list`.")], home: Home = None) -> None:
    """Refuse a key from now on. Its team's jobs go on."""
    with _keys(home) as keys:
        keys.revoke(key_id)
    print(f"Revoked {key_id}.", file=sys.stderr)


@contextmanager
def _keys(home: Path | None) -> "Iterator[Keys]":
    from mixtune_service.settings import read_settings
    from mixtune_service.store.store import open_store

    store = open_store(read_settings(home))
    with closing(store.database):
        print(f"Database: {store.database.engine.url}", file=sys.stderr)
        yield store.keys


def _shown(key: "KeyRecord") -> dict[str, Any]:
    return {name: value for name, value in vars(key).items() if name != "secret_hash"}
