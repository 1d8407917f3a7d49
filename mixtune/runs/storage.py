"""Files on a disk or in a bucket, behind one type.

A bucket cannot append or rename, so nothing here does: a file is written once, and appears whole or not at all.
"""

import datetime
import errno
import functools
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, ParamSpec, TypeVar, cast

import tenacity

from mixtune.errors import RunError, UserError

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

P = ParamSpec("P")
T = TypeVar("T")

OUTAGE_SECONDS = 300.0
_GCS_RETRY_SECONDS = 5
_COPY_BYTES = 8 << 20
_PARTIAL = ".partial"
_OUTAGE_SIGNS = (
    "NETWORK_CONNECTION",
    "SERVICE_UNAVAILABLE",
    "INTERNAL_FAILURE",
    "SLOW_DOWN",
    "THROTTLING",
    "REQUEST_TIMEOUT",
    "HTTP status 5",
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "Retry policy exhausted",
    "curlCode",
)
_reached: set[str] = set()


class StorageError(RunError, OSError):
    """The storage is full, or stayed away for longer than we wait."""


def _is_outage(error: BaseException) -> bool:
    return (
        isinstance(error, OSError) and not isinstance(error, RunError) and any(s in str(error) for s in _OUTAGE_SIGNS)
    )


def _waited_enough(attempts: tenacity.RetryCallState) -> bool:
    # A store that has never answered is more likely a wrong address than an outage.
    return (attempts.seconds_since_start or 0) > (OUTAGE_SECONDS if _reached else 10)


def retried(action: Callable[P, T]) -> Callable[P, T]:
    """Repeats `action`, which must be safe to repeat, while the object store is away."""

    @functools.wraps(action)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage), wait=tenacity.wait_exponential(0.25, 10), stop=_waited_enough
        )
        try:
            return retrying(action, *args, **kwargs)
        except tenacity.RetryError as error:
            raise StorageError(f"The object store cannot be reached: {error.last_attempt.exception()}") from None

    return wrapper


@functools.cache
def _filesystem(scheme: str, bucket: str, endpoint: str | None) -> "FileSystem":
    from pyarrow import fs

    if scheme == "gs":
        # Left to itself it would try for 15 minutes. `retried` decides how long an outage may last.
        limit = datetime.timedelta(seconds=_GCS_RETRY_SECONDS)
        if not endpoint:
            return fs.GcsFileSystem(retry_time_limit=limit)
        protocol, _, host = endpoint.rstrip("/").rpartition("://")
        return fs.GcsFileSystem(
            anonymous=True, scheme=protocol or "http", endpoint_override=host, retry_time_limit=limit
        )
    if scheme != "s3":
        return fs.LocalFileSystem()
    region = _s3_region(bucket, endpoint)
    return fs.S3FileSystem(region=region, endpoint_override=endpoint, allow_delayed_open=True, request_timeout=60)


def _s3_region(bucket: str, endpoint: str | None) -> str:
    """S3 names a bucket's region in every answer, even in a refusal. `AWS_REGION` is for a server that does not."""
    import httpx2

    usual = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    server = endpoint or f"s3.{usual}.amazonaws.com" + ".cn" * usual.startswith("cn-")
    try:
        answer = httpx2.head(f"{server.rstrip('/') if '://' in server else 'https://' + server}/{bucket}", timeout=10)
    except (httpx2.HTTPError, httpx2.InvalidURL):
        return usual
    return str(answer.headers.get("x-amz-bucket-region") or usual)


@dataclass(frozen=True, init=False)
class Location:
    """An absolute local path, or an `s3://` or `gs://` URL.

    `AWS_ENDPOINT_URL` selects another S3 server, and `STORAGE_EMULATOR_HOST` a GCS emulator.
    """

    url: str

    def __init__(self, where: "str | os.PathLike[str] | Location") -> None:
        text = str(where).removeprefix("file://")
        scheme, separator, rest = text.partition("://")
        if separator and (scheme not in ("s3", "gs") or not rest.strip("/")):
            raise UserError(f"{text} is no place to keep files. Give a folder, s3://bucket/path or gs://bucket/path.")
        object.__setattr__(self, "url", text.rstrip("/") if separator else os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def local(self) -> Path | None:
        """The path, unless this is in a bucket."""
        return Path(self.url) if self.url.startswith("/") else None

    @property
    def _path(self) -> str:
        return self.url if self.local else self.url.partition("://")[2]

    @property
    def _is_on_gcs(self) -> bool:
        return self.url.startswith("gs://")

    @property
    def _store(self) -> "FileSystem":
        if self.local:
            return _filesystem("", "", None)
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        endpoint = os.environ.get("STORAGE_EMULATOR_HOST") if self._is_on_gcs else endpoint
        return _filesystem(self.url.partition("://")[0], self._path.partition("/")[0], endpoint)

    @retried
    def _info(self) -> "FileInfo":
        info = self._store.get_file_info(self._path)
        if not self.local:
            _reached.add(self.url.partition("://")[0])
        return info

    @retried
    def _list(self, *, recursive: bool) -> "list[FileInfo]":
        from pyarrow.fs import FileSelector

        found = self._store.get_file_info(FileSelector(self._path, allow_not_found=True, recursive=recursive))
        return sorted((info for info in found if not info.path.endswith(_PARTIAL)), key=lambda info: info.path)

    def exists(self) -> bool:
        return self.local.exists() if self.local else bool(self._info().type.name != "NotFound")

    def is_file(self) -> bool:
        return self.local.is_file() if self.local else bool(self._info().is_file)

    def size(self) -> int:
        size = self._info().size
        if size is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url)
        return int(size)

    def children(self) -> "list[Location]":
        """The files and folders directly below, by name; none if this does not exist."""
        # pyarrow's listing of GCS leaves out the folders that exist only as a part of their files' names.
        below = (info.path[len(self._path) + 1 :] for info in self._list(recursive=self._is_on_gcs))
        return [self / name for name in sorted({path.partition("/")[0] for path in below} - {""})]

    def files(self) -> dict[str, int]:
        """The size of every file below, by its relative path."""
        return {info.path[len(self._path) + 1 :]: info.size for info in self._list(recursive=True) if info.is_file}

    @retried
    def open_read(self) -> BinaryIO:
        """A seekable file. In a bucket each read is a request: read in large pieces."""
        return self.local.open("rb") if self.local else cast(BinaryIO, self._store.open_input_file(self._path))

    @retried
    def read_bytes(self, start: int = 0, length: int | None = None) -> bytes:
        with self.open_read() as file:
            file.seek(start)
            return file.read() if length is None else file.read(length)

    @contextmanager
    def open_write(self) -> Iterator[BinaryIO]:
        """Writes a new file; an error inside the block leaves none. Wrap the caller in `retried` to outlast outages."""
        if self.local:
            with _replacing(self.local) as file:
                yield file
            return
        try:
            with self._store.open_output_stream(self._path, compression=None) as stream:
                yield cast(BinaryIO, stream)
        except BaseException:
            with suppress(OSError):
                self._store.delete_file(self._path)
            raise

    @retried
    def write_bytes(self, content: bytes) -> None:
        """Creates or replaces the file; after an error the old content is still there."""
        with _replacing(self.local) if self.local else self._store.open_output_stream(self._path, None) as file:
            file.write(content)

    def copy_to(self, target: "Location") -> None:
        """Copies a file, or a folder with all below it."""
        if self.is_file():
            self._copy_file(target)
        elif not self.exists():
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", self.url)
        else:
            for name in self.files():
                (self / name)._copy_file(target / name)

    @retried
    def _copy_file(self, target: "Location") -> None:
        with self.open_read() as source, target.open_write() as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)

    @retried
    def delete(self) -> None:
        """Removes a file, or a folder with all below it, if there is one."""
        with suppress(FileNotFoundError):
            if self.is_file():
                self._store.delete_file(self._path)
            elif self.exists():
                self._store.delete_dir(self._path)


@contextmanager
def _replacing(path: Path) -> Iterator[io.BufferedWriter]:
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"The disk is full, so {path} could not be written. Free some space, or lower checkpoints.keep, "
                "then run the same command again."
            ) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()
