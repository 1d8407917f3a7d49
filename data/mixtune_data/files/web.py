"""Files behind http(s) URLs, the Hub's included. A broken connection goes on from the byte where it broke."""

import functools
import html
import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

import httpx2
import tenacity

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.team_secrets import token_advice

T = TypeVar("T")

START_SECONDS = 5.0
"""How long to try a URL that has never answered, and so may be a mistake."""
OUTAGE_SECONDS = 660.0
"""How long to try any other. It outlasts two windows of the Hub's rate limit."""
_MAX_REDIRECTS = 10
_MAX_INDEX_BYTES = 32 << 20
_MAX_INDEX_DEPTH = 8


@functools.cache
def _client() -> httpx2.Client:
    limits = httpx2.Limits(max_connections=None)  # Each open file of each source holds one.
    return httpx2.Client(timeout=60, limits=limits, headers={"Accept-Encoding": "identity"})


def _is_busy(response: httpx2.Response) -> bool:
    return response.status_code in (408, 429) or response.is_server_error


def _may_pass(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    return _is_busy(response) if response is not None else isinstance(error, httpx2.TransportError)


def _asked_wait(attempts: tenacity.RetryCallState) -> int | None:
    """The seconds that a busy server's `RateLimit` or `Retry-After` header names."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    response = getattr(attempts.outcome and attempts.outcome.exception(), "response", None)
    if response is None:
        return None
    if response.status_code == 429 and (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else None


def patiently(action: Callable[[], T], *, answered_before: bool = False) -> T:
    """Repeats `action` while its server is away or busy, and in the end raises the last error."""
    backoff = tenacity.wait_exponential(0.02, 30)

    def wait(attempts: tenacity.RetryCallState) -> float:
        return backoff(attempts) + (_asked_wait(attempts) or 0)

    def stop(attempts: tenacity.RetryCallState) -> bool:
        is_there = answered_before or _asked_wait(attempts) is not None
        return tenacity.stop_before_delay(OUTAGE_SECONDS if is_there else START_SECONDS)(attempts)

    def announce(attempts: tenacity.RetryCallState) -> None:
        if seconds := _asked_wait(attempts):
            logging.getLogger(__name__).warning("The data's server limits requests. Waiting %d s, as it asks.", seconds)

    retry = tenacity.retry_if_exception(_may_pass)
    return tenacity.Retrying(retry=retry, wait=wait, stop=stop, before_sleep=announce, reraise=True)(action)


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
    if _is_busy(response):
        return httpx2.HTTPStatusError(answer, request=response.request, response=response)
    if on_hub and response.status_code in (401, 403):
        page = url.partition("/resolve/")[0]
        return UserError(f"The Hub answers {answer}. Ask for access at {page}, and {token_advice()}.")
    return UserError(f"{shown(url)} answers {answer}. Check the URL, and that it opens without signing in.")


def _ask(url: str, read: Callable[[httpx2.Response], T], offset: int = 0) -> T:
    def attempt() -> T:
        with closing(_get(url, offset)) as response:
            return read(response)

    try:
        return patiently(attempt)
    except httpx2.InvalidURL as error:
        raise UserError(f"{shown(url)} is no valid URL: {error}") from None
    except httpx2.HTTPError as error:
        raise UserError(f"{shown(url)} cannot be read: {error}") from None


def _declared_size(response: httpx2.Response) -> int | None:
    """The whole file's size, if the headers give it."""
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return None
    header = "Content-Range" if response.status_code == 206 else "Content-Length"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def web_size(url: str) -> int:
    """Asks with GET, since signed URLs refuse HEAD. Only a server that states no length is read to the end."""

    def size(response: httpx2.Response) -> int:
        declared = _declared_size(response)
        return sum(map(len, response.iter_bytes())) if declared is None else declared

    return _ask(url, size)


def honours_ranges(url: str) -> bool:
    return _ask(url, lambda response: response.status_code == 206, offset=1)


def web_folder(url: str, depth: int = 0) -> dict[str, str]:
    """The URLs that the index page at `url` links to below itself, by their relative paths."""
    page = _ask(url, lambda response: next(response.iter_bytes(_MAX_INDEX_BYTES), b"")).decode(errors="replace")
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
        try:
            if not self._pending:
                patiently(self._fill, answered_before=True)
        except httpx2.HTTPError as error:
            raise RunError(f"{shown(self._url)} stopped answering at byte {self._position}: {error}") from None
        count = min(wanted, len(self._pending))
        buffer[:count] = self._pending[:count]
        self._pending = self._pending[count:]
        self._position += count
        return count

    def _fill(self) -> None:
        try:
            while not self._pending:
                self._receive()
        except BaseException:
            self._hang_up()
            raise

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
            raise httpx2.ReadError("the answer ended early")
        self._pending = memoryview(chunk)[self._position - self._received :]
        self._received += len(chunk)

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response, self._pending = None, memoryview(b"")

    def close(self) -> None:
        self._hang_up()
        super().close()
