"""Files behind http(s) URLs, the Hub's included. A broken connection goes on from the byte where it broke."""

import functools
import html
import io
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import httpx2

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import require_allowed

START_WAITS = (0.2, 0.5, 1.0, 2.0)
"""Seconds between attempts while a URL has never answered, and so may be a mistake."""
OUTAGE_WAITS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0, 60.0, 60.0, 60.0)
_MAX_REDIRECTS = 10
_MAX_INDEX_BYTES = 32 << 20
_MAX_INDEX_DEPTH = 8


class _OutageError(Exception):
    """The server is busy, or its answer ended early."""


_PASSING = (httpx2.TransportError, _OutageError)


@functools.cache
def _client() -> httpx2.Client:
    return httpx2.Client(timeout=60, headers={"Accept-Encoding": "identity"})


def shown(url: str) -> str:
    """The URL without its password and query, which may be secrets."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _get(url: str, offset: int) -> httpx2.Response:
    """An open response for the bytes from `offset` on. Each hop of a redirect is checked before it is asked."""
    on_hub = url.startswith("hf://")
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    if on_hub:
        from mixtune_data.files.hub import download_request

        url, credentials = download_request(url)
        headers |= credentials
    request = _client().build_request("GET", url, headers=headers)
    for _ in range(_MAX_REDIRECTS):
        if not on_hub:
            require_allowed(str(request.url))
        response = _client().send(request, stream=True)
        if response.is_success:
            return response
        response.close()
        if response.next_request is None:
            raise _refusal(url, response, on_hub)
        request = response.next_request
    raise UserError(f"{shown(url)} redirects more than {_MAX_REDIRECTS} times. Give the file's own URL.")


def _refusal(url: str, response: httpx2.Response, on_hub: bool) -> Exception:
    answer = f"{response.status_code} {response.reason_phrase}"
    if response.status_code in (408, 429) or response.is_server_error:
        return _OutageError(answer)
    if on_hub and response.status_code in (401, 403):
        page = url.partition("/resolve/")[0]
        return UserError(f"The Hub answers {answer}. Ask for access at {page}, and set HF_TOKEN.")
    return UserError(f"{shown(url)} answers {answer}. Check the URL, and that it opens without signing in.")


def _first_get(url: str) -> httpx2.Response:
    waits = iter(START_WAITS)
    while True:
        try:
            return _get(url, 0)
        except httpx2.InvalidURL as error:
            raise UserError(f"{shown(url)} is no valid URL: {error}") from None
        except _PASSING as error:
            if (wait := next(waits, None)) is None:
                raise UserError(f"{shown(url)} cannot be reached: {error}") from None
            time.sleep(wait)


def _declared_size(response: httpx2.Response) -> int | None:
    """The whole file's size, if the headers give it."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def web_size(url: str) -> int:
    """Asks with GET, since signed URLs refuse HEAD. Only a server that states no length is read to the end."""
    response = _first_get(url)
    try:
        size = _declared_size(response)
        return sum(map(len, response.iter_bytes())) if size is None else size
    except httpx2.TransportError as error:
        raise UserError(f"{shown(url)} cannot be read: {error}") from None
    finally:
        response.close()


def web_folder(url: str, depth: int = 0) -> dict[str, str]:
    """The URLs that the index page at `url` links to below itself, by their relative paths."""
    response = _first_get(url)
    try:
        page = next(response.iter_bytes(_MAX_INDEX_BYTES), b"").decode(errors="replace")
    finally:
        response.close()
    links = {urljoin(url, html.unescape(link)) for link in re.findall(r"""href=["']([^"'?#]+)["']""", page)}
    found = {}
    for link in sorted(link for link in links if link.startswith(url) and link != url):
        name = unquote(link.removeprefix(url))
        if not link.endswith("/"):
            found[name] = link
        elif depth < _MAX_INDEX_DEPTH:
            found |= {name + inner: target for inner, target in web_folder(link, depth + 1).items()}
    return found


class WebFile(io.RawIOBase):
    """A seekable file that holds one response open for as long as it is read in order."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size
        self._position = 0
        self._response: httpx2.Response | None = None
        self._chunks: Iterator[bytes] = iter(())
        self._pending = memoryview(b"")
        self._received = 0
        """The offset at which the next chunk starts."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._size - self._position)
        if wanted <= 0:
            return 0
        waits = iter(OUTAGE_WAITS)
        while not self._pending:
            try:
                self._receive()
            except _PASSING as error:
                self._hang_up()
                if (wait := next(waits, None)) is None:
                    raise RunError(f"{shown(self._url)} stopped answering at byte {self._position}: {error}") from None
                time.sleep(wait)
        count = min(wanted, len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        self._position += count
        return count

    def _receive(self) -> None:
        if self._response is None:
            self._response = _get(self._url, self._position)
            self._chunks = self._response.iter_bytes()
            # A server that ignores Range starts at 0, and what we have already is passed over.
            self._received = self._position if self._response.status_code == 206 else 0
            if (size := _declared_size(self._response)) is not None and size < self._size:
                raise UserError(f"{shown(self._url)} has changed: it had {self._size:,} bytes, and now has {size:,}.")
        chunk = next(self._chunks, None)
        if chunk is None:
            raise _OutageError("the answer ended early")
        self._pending = memoryview(chunk)[self._position - self._received :]
        self._received += len(chunk)

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response, self._pending = None, memoryview(b"")

    def close(self) -> None:
        self._hang_up()
        super().close()
