"""Every failure leaves as `{"error": {"message", "type", "param", "code"}}`."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException

from mixtune.client.objects import ErrorBody, ErrorDetail
from mixtune.errors import RunError, UserError
from mixtune_service.refusals import Refusal, Unavailable

log = logging.getLogger(__name__)

_EXAMPLE = {
    "error": {
        "message": "train.step is not a setting. Did you mean steps?",
        "type": "invalid_request_error",
        "param": "train.step",
        "code": "invalid_request",
    }
}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "model": ErrorBody,
        "description": "Refused. The message names the cause and the fix.",
        "content": {"application/json": {"example": _EXAMPLE}},
    },
    503: {"model": ErrorBody, "description": "The database, the storage or Ray is away. Try again."},
}


def refusal_response(error: UserError) -> JSONResponse:
    kind = type(error) if isinstance(error, Refusal) else Refusal
    return _response(kind.status, kind.code, error.message, error.param)


def handle_errors(app: FastAPI) -> None:
    for kind in (UserError, RunError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)
    for database_error in (OperationalError, InterfaceError, PoolTimeout):
        app.add_exception_handler(database_error, _database_away)
    app.add_exception_handler(Exception, _unexpected)


async def _handle(request: Request, error: Exception) -> JSONResponse:
    match error:
        case UserError():
            return refusal_response(error)
        case RequestValidationError():
            finding = error.errors()[0]
            param = str(finding["loc"][-1])
            return refusal_response(UserError(f"{param}: {finding['msg']}.", param))
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']}. The routes are listed at /docs."
            code = error.detail.lower().replace(" ", "_")
            return _response(error.status_code, code, message, headers=error.headers)
    return refusal_response(Unavailable(str(error)))


async def _database_away(request: Request, error: Exception) -> JSONResponse:
    log.error(
        "%s %r: the database does not answer: %s", request.method, request.scope["path"], getattr(error, "orig", error)
    )
    return refusal_response(Unavailable("The service's database does not answer. Try again shortly."))


async def _unexpected(request: Request, error: Exception) -> JSONResponse:
    log.error("%s %r failed", request.method, request.scope["path"])
    return _response(500, "internal_error", "The service failed on this request. Its log has the details.")


def _response(
    status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    kind = "server_error" if status >= 500 else "authentication_error" if status == 401 else "invalid_request_error"
    headers = dict(headers or {})
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (409, 429):
        headers["x-should-retry"] = "false"  # OpenAI's SDK would otherwise send it twice more
    body = ErrorBody(error=ErrorDetail(message=message, type=kind, param=param, code=code))
    return JSONResponse(body.model_dump(), status, headers)
