"""Checks that come before any route."""

import ipaddress
import re

from anyio import to_thread
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mixtune.errors import UserError
from mixtune_service.api.errors import refusal_response
from mixtune_service.refusals import Forbidden
from mixtune_service.store.keys import Keys

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::\d+)?", re.IGNORECASE)


class LocalOnly:
    """Until a key is made, being on this machine is the only credential; and a web page in a browser here is not it."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys
        self._has_keys = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._refusal(scope) if scope["type"] == "http" else None
        await (refusal_response(refusal) if refusal else self._app)(scope, receive, send)

    async def _refusal(self, scope: Scope) -> UserError | None:
        if "\0" in scope["path"] or b"%00" in scope["query_string"]:
            return UserError("The URL holds a NUL character.")
        if self._has_keys or not (foreign := _foreign(scope)):
            return None
        self._has_keys = await to_thread.run_sync(self._keys.any_made)
        advice = "Until a key is made with `mixtune keys create`, the service answers only programs on its own machine."
        return None if self._has_keys else Forbidden(f"{foreign} {advice}")


def _foreign(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    if scope.get("client") and not _is_loopback(scope["client"][0]):
        return "The request comes from another machine."
    # A page can make its own name resolve to 127.0.0.1; the browser then still sends that name as the host.
    if not (named := _HOST.fullmatch(host)) or not _is_loopback(named[1] or named[2]):
        return f"The request is for the host {host!r}."
    follows_link = headers.get("sec-fetch-mode") == "navigate" and not scope["path"].startswith("/v1")
    from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_link
    if from_elsewhere or headers.get("origin", f"http://{host}") != f"http://{host}":
        return "The request comes from another site's web page."
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
