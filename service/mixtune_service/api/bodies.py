"""Request bodies, read only once the caller is known, and only up to a limit."""

from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from mixtune.errors import UserError
from mixtune.spec.document import parse_document
from mixtune.spec.keys import join_key
from mixtune.spec.limits import MAX_BYTES
from mixtune_service.api.context import TheCaller
from mixtune_service.refusals import TooLarge, TooSlow

M = TypeVar("M", bound=BaseModel)

_SILENCE_SECONDS = 120


async def body_chunks(request: Request, limit: int, too_large: TooLarge) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size, stream = 0, request.stream()
    while True:
        try:
            with anyio.fail_after(_SILENCE_SECONDS):
                chunk = await anext(stream, b"")
        except TimeoutError:
            raise TooSlow(f"No more of the body came for {_SILENCE_SECONDS} seconds. Send it again.") from None
        except ClientDisconnect:
            raise UserError("The request broke off before its end.") from None
        if not chunk:
            return
        if (size := size + len(chunk)) > limit:
            raise too_large
        yield chunk


async def read_body(request: Request, limit: int = MAX_BYTES) -> bytes:
    too_large = TooLarge(f"The body may have {limit >> 10:,} KiB at most. Data goes in an upload: POST /v1/files.")
    return b"".join([chunk async for chunk in body_chunks(request, limit, too_large)])


async def _document(request: Request, _caller: TheCaller) -> Any:
    is_yaml = request.headers.get("content-type", "").partition(";")[0].strip().endswith("yaml")
    body = await read_body(request)
    try:
        return await anyio.to_thread.run_sync(lambda: parse_document(body, yaml=is_yaml))
    except UserError as error:
        if "not valid JSON" in error.message:
            raise UserError(f"{error} To send YAML, set Content-Type: application/yaml.") from None
        raise


Document = Annotated[Any, Depends(_document)]


def validated(model: type[M], document: Any, unknown: str) -> M:
    """`unknown` is what to say about a key that `model` does not have."""
    try:
        return model.model_validate({} if document is None else document)
    except ValidationError as error:
        finding = error.errors()[0]
        param = join_key(finding["loc"])
        if not param:
            raise UserError("The body must be a JSON object.") from None
        if finding["type"] == "extra_forbidden":
            raise UserError(f"{param} {unknown}", param) from None
        raise UserError(f"{param}: {finding['msg'].removeprefix('Value error, ')}.", param) from None


def documented_body(model: type[BaseModel], example: Mapping[str, Any], *, required: bool = True) -> dict[str, Any]:
    """The OpenAPI entry of a body that the route reads itself. `app.BODIES` lists the schemas."""
    content = {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}, "example": example}
    return {"requestBody": {"required": required, "content": {"application/json": content}}}
