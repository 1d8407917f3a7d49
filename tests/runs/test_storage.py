import errno
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mixtune.errors import UserError
from mixtune.runs import storage
from mixtune.runs.storage import Location, StorageError
from tests.support.programs import free_port


@pytest.fixture(params=["disk", "gcs", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    if request.param == "gcs":
        return Location(f"gs://{request.getfixturevalue('gcs_server').bucket}/{uuid.uuid4().hex}")
    return Location(tmp_path / "place" if request.param == "disk" else request.getfixturevalue("s3_bucket"))


def test_files_are_written_listed_copied_and_deleted(place, tmp_path):
    assert (place.exists(), place.children(), place.files()) == (False, [], {})
    (place / "a b/ü#?.gz").write_bytes(b"0123456789")
    (place / "empty").write_bytes(b"")
    assert place.files() == {"a b/ü#?.gz": 10, "empty": 0}
    assert [child.name for child in place.children()] == ["a b", "empty"]
    assert (place / "a b/ü#?.gz").read_bytes(3, 4) == b"3456"
    place.copy_to(Location(tmp_path / "copy"))
    assert (tmp_path / "copy/a b/ü#?.gz").read_bytes() == b"0123456789"
    (place / "a b").delete()
    (place / "never there").delete()
    assert place.files() == {"empty": 0}
    with pytest.raises(FileNotFoundError):
        (place / "a b/ü#?.gz").read_bytes()


def test_a_write_that_breaks_off_leaves_no_file(place):
    def write():
        with (place / "half").open_write() as file:
            file.write(b"half")
            raise KeyError

    with pytest.raises(KeyError):
        write()
    assert place.files() == {}


def test_a_full_disk_is_said_plainly_and_keeps_the_old_content(tmp_path, monkeypatch):
    file = Location(tmp_path / "file")
    file.write_bytes(b"old")

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(StorageError, match="The disk is full"):
        file.write_bytes(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.slow
def test_an_outage_is_outlasted_and_a_long_one_is_reported(s3_server, s3_bucket, monkeypatch):
    file = Location(s3_bucket) / "file"
    assert not file.exists()
    s3_server.stop()
    comeback = threading.Timer(1, s3_server.start)
    try:
        with monkeypatch.context() as impatient, pytest.raises(StorageError, match="cannot be reached"):  # noqa: PT012
            impatient.setattr(storage, "OUTAGE_SECONDS", 0)
            file.write_bytes(b"lost")
    finally:
        comeback.start()
    file.write_bytes(b"kept")
    comeback.join()
    assert file.read_bytes() == b"kept"


def test_gcs_is_tried_no_longer_than_an_outage_may_last(monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{free_port()}")
    monkeypatch.setattr(storage, "_GCS_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(storage, "_reached", {"gs"})
    monkeypatch.setattr(storage, "OUTAGE_SECONDS", 0)
    with pytest.raises(StorageError, match="cannot be reached"):
        Location("gs://tests/file").exists()


class TwoRegions(BaseHTTPRequestHandler):
    """Each bucket is named for its region. As S3 does, it refuses a request that was signed for another."""

    def do_HEAD(self):
        region = self.path.split("/")[1]
        self.send_response(200 if f"/{region}/s3/" in self.headers.get("Authorization", "") else 301)
        self.send_header("x-amz-bucket-region", region)
        self.send_header("Content-Length", "7")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_each_s3_bucket_is_asked_in_its_own_region(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TwoRegions) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_REGION", "us-west-2")
        sizes = [Location(f"s3://{region}/file").size() for region in ("us-west-2", "eu-north-1")]
        server.shutdown()
    assert sizes == [7, 7]


def test_an_unknown_scheme_is_refused():
    with pytest.raises(UserError, match="s3://bucket/path"):
        Location("ftp://host/path")
