"""`mixtune usage` and `mixtune limits`."""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from mixtune.cli.tables import AsJson, print_json, print_table
from mixtune.client import Client, Limits
from mixtune.errors import UserError

limits = typer.Typer(no_args_is_help=True, help="Show and set what teams may use.")


def usage(
    month: Annotated[str | None, typer.Option(metavar="2026-12", help="In UTC.", show_default="this month")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many jobs to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the GPU hours, cost and disk of your team and its jobs. An admin key shows every team."""
    with Client() as client:
        found = client.usage(month, limit)
    if as_json:
        print_json(found)
        return
    cost = f"Cost ({found.currency})"
    teams = (
        (
            one.team,
            _out_of(one.gpu_hours, one.limits.gpu_hours, _hours),
            _money(one.cost),
            _out_of(one.gpus, one.limits.gpus, str),
            _out_of(one.disk_bytes, one.limits.disk_bytes, decimal),
        )
        for one in found.teams
    )
    print_table(("Team", f"GPU hours in {found.month}", cost, "GPUs now", "Disk now"), teams, if_empty="")
    print()
    jobs = (
        (one.id, one.team, one.status or "deleted", _hours(one.gpu_hours), _money(one.cost), decimal(one.disk_bytes),
         one.name or "")
        for one in found.jobs
    )  # fmt: skip
    print_table(("Job", "Team", "Status", "GPU hours", cost, "Disk", "Name"), jobs, if_empty="No job has used any.")
    if found.has_more:
        print("There are more jobs; --limit shows them.", file=sys.stderr)


@limits.command("list")
def list_limits(as_json: AsJson = False) -> None:
    """Show your team's limits. An admin key shows all that have been set."""
    with Client() as client:
        _print_limits(client.limits(), as_json)


@limits.command("set")
def set_limits(
    team: Annotated[str | None, typer.Argument(metavar="[TEAM]")] = None,
    every_team: Annotated[
        bool, typer.Option("--all", help="For every team that has no such limit of its own.")
    ] = False,
    gpus: Annotated[str | None, typer.Option(metavar="N", help="At once.")] = None,
    gpu_hours: Annotated[str | None, typer.Option(metavar="N", help="In a calendar month.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="2TB", help="For uploads and jobs together.")] = None,
    priority: Annotated[str | None, typer.Option(metavar="N", help="The highest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set a team's limits; `none` removes one. It needs an admin key."""
    if (team is not None) == every_team:
        raise UserError("Name one team, or give --all.")
    given = {"gpus": gpus, "gpu_hours": gpu_hours, "disk_bytes": disk, "priority": priority}
    changes = {name: None if text.lower() == "none" else text for name, text in given.items() if text is not None}
    if not changes:
        raise UserError("Give at least one of --gpus, --gpu-hours, --disk and --priority.")
    if disk and disk.strip().isdecimal() and int(disk):
        raise UserError(f"--disk {disk} has no unit. Write it as {disk}GB or {disk}TB.")
    with Client() as client:
        _print_limits([client.set_limits("*" if team is None else team, **changes)], as_json)


def _print_limits(found: list[Limits], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = (
        (
            "all teams" if one.team == "*" else one.team,
            *(_or_dash(*pair) for pair in ((one.gpus, str), (one.gpu_hours, _hours), (one.disk_bytes, decimal))),
            _or_dash(one.priority, str),
        )
        for one in found
    )
    headings = ("Team", "GPUs at once", "GPU hours a month", "Disk", "Highest priority")
    print_table(headings, rows, if_empty="No limit has been set.")


def _or_dash(value: float | None, shown: Callable[[Any], str]) -> str:
    return "-" if value is None else shown(value)


def _out_of(used: float, limit: float | None, shown: Callable[[Any], str]) -> str:
    return shown(used) if limit is None else f"{shown(used)} of {shown(limit)}"


def _hours(hours: float) -> str:
    return f"{hours:,.2f}".removesuffix(".00")


def _money(cost: float | None) -> str:
    return _or_dash(cost, "{:,.2f}".format)
