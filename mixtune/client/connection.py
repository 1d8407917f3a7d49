"""Internal: HTTP to the service, with its failures turned into plain errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from pydantic import ValidationError

from mixtune.client.objects import ErrorBody
from mixtune.errors import RunError, UserError


class ApiError(UserError):
    """The service refused the request. `status` is the HTTP status, `code` its name for the cause."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str = "") -> None:
        super().__init__(message, param)
        self.status = status
        self.code = code


class ServiceError(RunError):
    """The service could not be reached, or could not answer. Trying again later may help."""


class ServiceConnection:
    def __init__(self, url: str, api_key: str | None) -> None:
        if not re.fullmatch(r"https?://[^\s/]+\S*", url):
            raise UserError(f"{url!r} is not the service's URL. MIXTUNE_URL looks like http://127.0.0.1:8000.")
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise UserError("The API key holds a space or an unusual character. Copy it again into MIXTUNE_API_KEY.")
        self.url = url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._http = httpx2.Client(
                base_url=f"{self.url}/v1", headers=headers, timeout=httpx2.Timeout(60, connect=10)
            )
        except httpx2.InvalidURL as error:
            raise UserError(f"{url!r} is not the service's URL: {error}. Check MIXTUNE_URL.") from None

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        with self.stream(method, path, **options) as response:
            response.read()
            return response

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        params = {name: value for name, value in options.pop("params", {}).items() if value is not None}
        response = None
        try:
            with self._http.stream(method, path, params=params, **options) as response:
                if not response.is_success:
                    raise self._failure(response)
                yield response
        except httpx2.TransportError as error:
            if response is not None:
                cause = str(error) or "timed out"
                raise ServiceError(f"The answer from {self.url} broke off ({cause}). Try again.") from None
            raise ServiceError(
                f"No answer from the service at {self.url} ({str(error) or 'timed out'}). "
                "Start it with `mixtune serve`, or set MIXTUNE_URL."
            ) from None

    def close(self) -> None:
        self._http.close()

    def _failure(self, response: httpx2.Response) -> Exception:
        try:
            error = ErrorBody.model_validate_json(response.read()).error
        except ValidationError:
            message = f"{self.url} answered {response.status_code} {response.reason_phrase}, not as mixtune would."
            return ServiceError(message) if response.is_server_error else UserError(f"{message} Check MIXTUNE_URL.")
        if response.is_server_error:
            return ServiceError(error.message)
        return ApiError(error.message, error.param, response.status_code, error.code)
