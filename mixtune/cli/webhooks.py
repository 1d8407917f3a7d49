"""`mixtune webhooks`."""

import sys
from typing import Annotated

import typer

from mixtune.cli.tables import AsJson, local_time, print_json, print_table
from mixtune.client import Client, Webhook

app = typer.Typer(no_args_is_help=True, help="Have an address told when your team's jobs end, fail or pause.")


@app.command()
def add(url: Annotated[str, typer.Argument(help="The operator must allow it.")], as_json: AsJson = False) -> None:
    """Add a webhook, and print the secret that its deliveries are signed with."""
    with Client() as client:
        webhook = client.add_webhook(url)
    print(f"Made {webhook.id}. Its secret is shown only now.", file=sys.stderr)
    if as_json:
        print_json(webhook)
    else:
        print(webhook.secret)


@app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List your team's webhooks, and how their deliveries fare."""
    with Client() as client:
        found = client.webhooks()
    if as_json:
        print_json(found)
        return
    rows = ((one.id, one.url, str(one.pending), _latest(one)) for one in found)
    print_table(("Webhook", "URL", "Pending", "Latest try"), rows, if_empty="No webhooks.")


@app.command()
def delete(webhook_id: Annotated[str, typer.Argument(metavar="ID", help="From `mixtune webhooks list`.")]) -> None:
    """Remove a webhook, with the events that it has yet to get."""
    with Client() as client:
        client.delete_webhook(webhook_id)
    print(f"Deleted {webhook_id}.", file=sys.stderr)


def _latest(webhook: Webhook) -> str:
    return webhook.error or (f"Delivered {local_time(webhook.delivered_at)}" if webhook.delivered_at else "None yet")
