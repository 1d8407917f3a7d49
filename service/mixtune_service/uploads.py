"""Stores an upload as it arrives, without holding it in memory or on the service's own disk."""

import re
import shutil
import tarfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from mixtune.client.archive import PIECE_BYTES
from mixtune.errors import UserError
from mixtune.runs import tar
from mixtune.runs.storage import Location
from mixtune_service.deletion import delete_file
from mixtune_service.multipart import FormPart
from mixtune_service.refusals import TooLarge
from mixtune_service.store.records import UploadRecord, new_id
from mixtune_service.store.store import Store

PURPOSES = ("fine-tune", "user_data")
MAX_ARCHIVE_MEMBERS = 10_000
_MAX_NAME_BYTES = 255
_HEARTBEAT_SECONDS = 30


def receive(parts: Iterable[FormPart], team: str, store: Store) -> UploadRecord:
    """The form has the field `file`, and may have `purpose`. An upload that fails leaves nothing."""
    file = UploadRecord(new_id("file"), team)
    store.files.begin(file)
    try:
        for part in parts:
            if part.name == "purpose":
                file = replace(file, purpose=_purpose(part))
            elif part.name != "file":
                raise UserError(f"The form field {part.name!r} is not supported. Send file and purpose.", part.name)
            elif file.stored_name:
                raise UserError("Send one file at a time, or several as one .tar archive.", "file")
            else:
                file = _store_content(part, file, store)
        if not file.stored_name:
            raise UserError("The form field file is missing. With curl, send it as -F file=@data.jsonl.", "file")
        file = replace(file, state="ready")
        store.files.update_upload(file)
    except BaseException:
        delete_file(file, store)
        raise
    return file


def stored_name(filename: str) -> str:
    """A harmless name with the same endings, which tell the format. With no ending it is JSON Lines, as for OpenAI."""
    stem, dot, endings = re.sub(r"[^A-Za-z0-9.-]+", "_", re.split(r"[/\\]", filename)[-1])[-100:].partition(".")
    endings = re.sub(r"\.+", ".", endings).strip(".").removesuffix(".partial")
    return f"{stem.strip('_-') or 'upload'}.{endings if dot and endings not in ('', 'partial') else 'jsonl'}"


def _purpose(part: FormPart) -> str:
    purpose = part.short_text()
    if purpose not in PURPOSES:
        raise UserError(f"The purpose {purpose!r} is not supported. Use {' or '.join(PURPOSES)}.", "purpose")
    return purpose


def _store_content(part: FormPart, file: UploadRecord, store: Store) -> UploadRecord:
    if not part.filename:
        raise UserError("The field file has no file name. With curl, send it as -F file=@data.jsonl.", "file")
    if len(part.filename.encode()) > _MAX_NAME_BYTES or re.search(r"[\x00-\x1f\x7f]", part.filename):
        raise UserError(f"A file's name has at most {_MAX_NAME_BYTES} bytes and no control characters.", "file")
    is_folder = part.filename.lower().endswith(".tar")
    name = "folder" if is_folder else stored_name(part.filename)
    file = replace(file, filename=part.filename, stored_name=name, is_folder=is_folder)
    target, content = store.places.content(file), _with_heartbeat(part.content, file, store)
    size = _unpack(content, target) if is_folder else _write(content, target)
    if not size:
        raise UserError(f"{part.filename} is empty.", "file")
    return replace(file, size=size)


def _with_heartbeat(content: Iterable[bytes], file: UploadRecord, store: Store) -> Iterator[bytes]:
    size, beaten_at, limit = 0, time.monotonic(), store.settings.max_upload_size
    for piece in content:
        size += len(piece)
        if size > limit:
            raise upload_too_large(store)
        if time.monotonic() > beaten_at + _HEARTBEAT_SECONDS:
            store.files.update_upload(replace(file, size=size))
            beaten_at = time.monotonic()
        yield piece


def upload_too_large(store: Store) -> TooLarge:
    limit = store.settings.max_upload_size.human_readable(decimal=True)
    return TooLarge(
        f"An upload may be {limit} at most. Compress it, or give the URL of a bucket that holds it.", "file"
    )


def _write(content: Iterable[bytes], target: Location) -> int:
    with target.open_write() as stored:
        return sum(stored.write(piece) for piece in content)


def _unpack(content: Iterable[bytes], folder: Location) -> int:
    sizes: dict[PurePosixPath, int] = {}
    try:
        for count, (member, source) in enumerate(tar.members(content), 1):
            if count > MAX_ARCHIVE_MEMBERS:
                raise TooLarge(f"An archive may hold {MAX_ARCHIVE_MEMBERS:,} files at most.", "file")
            if (name := _member_name(member)) and source:
                with (folder / str(name)).open_write() as stored:
                    shutil.copyfileobj(source, stored, PIECE_BYTES)
                sizes[name] = member.size
    except (
        tarfile.TarError,
        ValueError,
        RecursionError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
    ) as error:
        cause = "a name is both a file and a folder" if isinstance(error, OSError) else error
        raise UserError(
            f"The archive cannot be unpacked: {cause}. Make it with `tar -C FOLDER -cf x.tar .`, and send it again.",
            "file",
        ) from None
    return sum(sizes.values())


def _member_name(member: tarfile.TarInfo) -> PurePosixPath | None:
    if member.isdir():
        return None
    name = PurePosixPath(member.name)
    plain = member.name.isprintable() and len(member.name.encode()) <= _MAX_NAME_BYTES
    if not plain or not name.parts or name.is_absolute() or ".." in name.parts:
        raise UserError(f"The archive holds {member.name[:100]!r}. Names must be short, and stay inside it.", "file")
    if not member.isreg() or member.issparse():
        raise UserError(f"{member.name!r} in the archive is no plain file. Make the archive with tar -h.", "file")
    return name
