"""Asks a model behind an OpenAI-compatible URL. No error repeats the server's words, which may hold the key."""

import asyncio
import os
from typing import Any

import httpx2 as httpx

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 60.0
_MOST_BYTES = 1 << 20


class NoReply(Exception):
    def __init__(self, cause: str, wait: float | None = None, status: int | None = None) -> None:
        super().__init__(cause)
        self.wait = wait
        """The seconds after which another try may help."""
        self.status = status


class ChatServer:
    def __init__(self, url: str, model: str, key_variable: str, timeout: float, tries: int) -> None:
        self._url, self._model, self._timeout, self._tries = url, model, timeout, tries
        key = os.environ.get(key_variable, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = httpx.AsyncClient(headers=headers, timeout=None, follow_redirects=False)

    async def reply(self, messages: list[dict[str, str]], **options: Any) -> bytes:
        """The response's body. No temperature is sent: reasoning models refuse any but their own."""
        body = {"model": self._model, "messages": messages, **options}
        for tries in range(1, self._tries):
            try:
                return await self._once(body)
            except NoReply as error:
                if error.wait is None:
                    raise
                await asyncio.sleep(min(error.wait * tries, _LONGEST_WAIT_SECONDS))
        return await self._once(body)

    async def _once(self, body: dict[str, Any]) -> bytes:
        try:
            # One deadline for all of it, since a server that trickles bytes never trips a timeout on reading.
            async with (
                asyncio.timeout(self._timeout),
                self.client.stream("POST", f"{self._url}/chat/completions", json=body) as response,
            ):
                if (status := response.status_code) != 200:
                    asked = response.headers.get("Retry-After", "")
                    wait = float(asked) if asked.isdecimal() else _FIRST_WAIT_SECONDS
                    passing = status in (408, 429) or status >= 500
                    raise NoReply(f"it answered with status {status}", wait if passing else None, status)
                content = b""
                async for part in response.aiter_bytes():
                    if len(content := content + part) > _MOST_BYTES:
                        raise NoReply("its reply was over 1 MB")
                return content
        except TimeoutError:
            raise NoReply(f"it took over {self._timeout:g} s", 0) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise NoReply(f"it could not be reached ({type(error).__name__})", _FIRST_WAIT_SECONDS) from None
