"""Request bodies, read only once the caller is known, and only up to a limit."""

import json
import math
import re
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from starlette.requests import ClientDisconnect

from mixtune.errors import UserError
from mixtune.spec.keys import join_key
from mixtune_service.api.context import TheCaller
from mixtune_service.reasons import one_line
from mixtune_service.refusals import TooLarge, TooSlow

M = TypeVar("M", bound=BaseModel)

MAX_BODY_BYTES = 1 << 20
MAX_YAML_BYTES = 64 << 10
MAX_DEPTH = 32
MAX_VALUES = 10_000
_SILENCE_SECONDS = 120
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} levels deep."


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


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    too_large = TooLarge(f"The body may have {limit >> 10:,} KiB at most. Data goes in an upload: POST /v1/files.")
    return b"".join([chunk async for chunk in body_chunks(request, limit, too_large)])


async def _document(request: Request, _caller: TheCaller) -> Any:
    is_yaml = request.headers.get("content-type", "").partition(";")[0].strip().endswith("yaml")
    body = await read_body(request, MAX_YAML_BYTES if is_yaml else MAX_BODY_BYTES)
    return await anyio.to_thread.run_sync(parse_document, body, is_yaml)


Document = Annotated[Any, Depends(_document)]


def parse_document(body: bytes, is_yaml: bool) -> Any:
    """Plain JSON values that any database can store; None for an empty body."""
    try:
        text = body.decode("utf-8-sig")
        document = _parse_yaml(text) if is_yaml else json.loads(text.strip() or "null", object_pairs_hook=_no_repeats)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except (ValueError, YAMLError, AssertionError) as error:  # ruamel asserts on an unknown %YAML version
        advice = "" if is_yaml else " To send YAML, set Content-Type: application/yaml."
        kind = "YAML" if is_yaml else "JSON"
        raise UserError(f"The body is not valid {kind} in UTF-8: {one_line(str(error))}.{advice}") from None
    _require_plain(document)
    return document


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


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"the key {key!r} is given twice")
        seen.add(key)
    return dict(pairs)


def _parse_yaml(text: str) -> Any:
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UserError(_TOO_DEEP)
        # A few lines of aliases unfold into gigabytes, and a tag can ask for any type.
        if isinstance(event, events.AliasEvent) or getattr(event, "ctag", None):
            raise UserError("YAML aliases and tags are not accepted here. Write them out, or use `mixtune submit`.")
    try:
        return YAML(typ="safe", pure=True).load(text)
    except TypeError:
        raise ValueError("a key is not text") from None


def _require_plain(document: Any) -> None:
    pending: list[tuple[tuple[str | int, ...], Any]] = [((), document)]
    for at, value in pending:
        if len(at) > MAX_DEPTH:
            raise UserError(_TOO_DEEP)
        if isinstance(value, dict | list):
            if len(pending) + len(value) > MAX_VALUES:
                raise TooLarge(f"The body has more than {MAX_VALUES:,} values. Data goes in an upload: POST /v1/files.")
            if isinstance(value, dict) and not all(isinstance(key, str) and _is_plain(key) for key in value):
                raise UserError(f"{join_key(at) or 'The body'} has a key that is not text.", join_key(at) or None)
            inner = value.items() if isinstance(value, dict) else enumerate(value)
            pending += (((*at, key), item) for key, item in inner)
        elif not _is_plain(value):
            message = f"{join_key(at) or 'The body'} must be a finite number, or quoted text without NUL characters."
            raise UserError(message, join_key(at) or None)


def _is_plain(value: object) -> bool:
    if isinstance(value, str):
        return not _NOT_TEXT.search(value)
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | None)
