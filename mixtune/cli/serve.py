"""`mixtune serve`."""

from pathlib import Path
from typing import Annotated

import typer

Home = Annotated[
    Path | None,
    typer.Option(help="Holds the database, uploads and runs, unless set otherwise.", show_default="~/.mixtune"),
]


def serve(
    host: Annotated[str, typer.Option(help="Any other address needs an API key first.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    home: Home = None,
) -> None:
    """Run the job service.

    It uses an embedded Ray and SQLite, unless MIXTUNE_RAY_URL and MIXTUNE_DATABASE_URL name others.
    """
    from mixtune_service import server
    from mixtune_service.settings import read_settings

    server.serve(read_settings(home), host, port)
