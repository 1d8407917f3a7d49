"""Files and folders in storage, as streamed responses."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from mixtune.client.archive import pack, packed_size, pieces
from mixtune.runs.storage import Location
from mixtune_service.refusals import NotFound

TAR = "application/x-tar"
BYTES = "application/octet-stream"


def documented_download(description: str, *media_types: str) -> dict[int | str, dict[str, Any]]:
    binary = {"schema": {"type": "string", "format": "binary"}}
    return {200: {"description": description, "content": dict.fromkeys(media_types, binary)}}


def file_response(file: Location, filename: str) -> StreamingResponse:
    return _attachment(pieces(file), file.size(), BYTES, filename)


def folder_response(folder: Location, filename: str) -> StreamingResponse:
    if not (sizes := folder.files()):
        raise NotFound(f"The files of {filename} are gone from the service's storage. Ask its operator.")
    return _attachment(pack(folder, sizes), packed_size(sizes), TAR, filename)


def _attachment(content: Iterator[bytes], size: int, media_type: str, filename: str) -> StreamingResponse:
    headers = {
        "Content-Length": str(size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(content, headers=headers, media_type=media_type)
