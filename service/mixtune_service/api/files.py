"""Uploads, shaped as in OpenAI's files API."""

from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse

from mixtune.client.objects import Deleted, File, Page
from mixtune_service import deletion, uploads
from mixtune_service.api.bodies import body_chunks
from mixtune_service.api.context import After, TheCaller, TheStore
from mixtune_service.api.downloads import BYTES, TAR, documented_download, file_response, folder_response
from mixtune_service.multipart import read_parts
from mixtune_service.store.records import UploadRecord

router = APIRouter(prefix="/v1/files", tags=["Files"])

_FORM_OVERHEAD_BYTES = 16 << 10
_FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": uploads.PURPOSES, "default": "fine-tune"},
    },
}


def _file(
    file_id: Annotated[str, Path(description="The upload's id.", examples=["file-0b7d2f6a9c1e4853"])],
    caller: TheCaller,
    store: TheStore,
) -> UploadRecord:
    return store.files.get(file_id, caller)


TheFile = Annotated[UploadRecord, Depends(_file)]


@router.post(
    "", openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}
)
async def upload_file(request: Request, caller: TheCaller, store: TheStore) -> File:
    """Stores a file, for a spec to name by its id. The name's ending tells the format; with none, it is JSON Lines.

    A `.tar` archive is unpacked and stands for a folder: several data files, a saved dataset, or a model.
    A `.zip` or `.tar.gz` of data files or documents is stored as it is, and read as a folder.
    """
    limit = store.settings.max_upload_size + _FORM_OVERHEAD_BYTES
    announced = int(request.headers.get("content-length", 0)) - _FORM_OVERHEAD_BYTES
    await anyio.to_thread.run_sync(store.usage.require_disk, caller.team, min(max(announced, 0), limit))
    chunks = body_chunks(request, limit, uploads.upload_too_large(store))

    async def next_chunk() -> bytes:
        return await anext(chunks, b"")

    parts = read_parts(request.headers.get("content-type", ""), iter(lambda: anyio.from_thread.run(next_chunk), b""))
    # An upload holds its thread for minutes, so it must not take one from the pool that all other routes share.
    threads = request.app.state.upload_threads
    return _shown(await anyio.to_thread.run_sync(uploads.receive, parts, caller.team, store, limiter=threads))


@router.get("")
def list_files(
    caller: TheCaller,
    store: TheStore,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=10_000, description="Items a page.")] = 10_000,
    order: Annotated[Literal["asc", "desc"], Query(description="By age; `desc` is newest first.")] = "desc",
    purpose: Annotated[str | None, Query(description="Only files with this purpose.")] = None,
) -> Page[File]:
    """Your team's uploads."""
    found = store.files.page(caller, limit=limit, after=after, purpose=purpose, oldest_first=order == "asc")
    return Page[File](data=list(map(_shown, found.items)), has_more=found.has_more)


@router.get("/{file_id}")
def get_file(file: TheFile) -> File:
    """One upload's name and size."""
    return _shown(file)


@router.get(
    "/{file_id}/content", response_class=StreamingResponse, responses=documented_download("The bytes.", BYTES, TAR)
)
def get_file_content(file: TheFile, store: TheStore) -> StreamingResponse:
    """The file as it was sent; a folder as a tar archive."""
    return (folder_response if file.is_folder else file_response)(store.places.content(file), file.filename)


@router.delete("/{file_id}")
def delete_file(file: TheFile, store: TheStore) -> Deleted:
    """Frees the upload's storage. Refused while an unfinished job needs it."""
    deletion.delete_file(file, store)
    return Deleted(object="file", id=file.id)


def _shown(file: UploadRecord) -> File:
    return File(
        id=file.id,
        filename=file.filename,
        bytes=file.size,
        purpose=file.purpose,
        is_folder=file.is_folder,
        created_at=int(file.created_at),
    )
