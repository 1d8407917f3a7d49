"""The page's addresses. They need no key, because they hold no data."""

import functools
import re
from collections.abc import Awaitable, Callable
from importlib import metadata, resources
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, HTMLResponse, Response
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mixtune import __version__

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent
_PAGES = {
    "/": "jobs",
    "/new": "new",
    "/compare": "compare",
    "/evaluations": "evaluations",
    "/usage": "usage",
    "/webhooks": "webhooks",
    "/secrets": "secrets",
    "/jobs/{job_id}": "job",
    "/evaluations/{job_id}": "evaluation",
}
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC = {file.name: file for file in (_FOLDER / "static").iterdir() if file.suffix in _MEDIA_TYPES}
_PLOTLY = f"/plotly/{metadata.version('plotly')}.js"
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self' 'unsafe-inline'",  # Plotly and the report bring their styles inline
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",  # a form that a script failed to take over must not put a key into a URL
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_TEMPLATES = Environment(loader=FileSystemLoader(_FOLDER / "templates"), autoescape=True, undefined=StrictUndefined)


def _page(name: str) -> Callable[[], Awaitable[HTMLResponse]]:
    async def show_page() -> HTMLResponse:
        html = _TEMPLATES.get_template(f"{name}.html").render(page=name, plotly=_PLOTLY, version=__version__)
        return HTMLResponse(html, headers=_HEADERS)

    return show_page


for _path, _name in _PAGES.items():
    router.add_api_route(_path, _page(_name))


@router.get("/static/{name}")
async def get_static_file(name: str) -> FileResponse:
    if name not in _STATIC:
        raise HTTPException(404)
    return FileResponse(_STATIC[name], headers=_HEADERS, media_type=_MEDIA_TYPES[_STATIC[name].suffix])


@router.get(_PLOTLY)
def get_plotly() -> Response:
    headers = _HEADERS | {"Cache-Control": "public, max-age=31536000, immutable"}
    return Response(_plotly_script(), headers=headers, media_type="text/javascript")


@functools.cache
def _plotly_script() -> bytes:
    """With its one huge function in brackets, a browser compiles it while it loads, and not a second time to run it."""
    script = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return re.sub(rb"(?s)\A(.{,999}? self : this, )\(\) => (\{.*\})(\)\);\s*)\Z", rb"\1(function () \2)\3", script)
