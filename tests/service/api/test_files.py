import io
import socket
import tarfile
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtune_service import deletion
from mixtune_service.multipart import read_parts
from mixtune_service.store.records import UploadRecord
from mixtune_service.uploads import stored_name
from tests.service.site import spec
from tests.support.programs import wait_until

HEAD = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="rows.jsonl"\r\n\r\n'
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def stored(site):
    return sorted(path for path in site.store.places.root.local.rglob("*") if path.is_file())


def tar(*members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.size, member.linkname = kind, 3 * (kind == tarfile.REGTYPE), "elsewhere"
            archive.addfile(member, io.BytesIO(b"abc"))
    return content.getvalue()


def test_a_file_comes_back_as_it_was_sent_and_its_name_is_only_text(site, http):
    name, content = "../../<b>données; [v2].jsonl.gz", bytes(range(256)) * 999
    file = http.post("/v1/files", files={"file": (name, content)}, data={"purpose": "user_data"}).json()
    assert (file["filename"], file["bytes"], file["purpose"]) == (name, len(content), "user_data")
    assert http.get("/v1/files").json() == {"object": "list", "data": [file], "has_more": False}
    assert http.get(f"/v1/files/{file['id']}/content").content == content
    (path,) = stored(site)
    assert (path.parent.name, path.suffixes) == (file["id"], [".jsonl", ".gz"])


@given(st.text(min_size=1))
def test_any_name_becomes_one_plain_visible_file_name(filename):
    name = stored_name(filename)
    assert name[0].isalnum()
    assert set(name) <= set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-")


@given(st.lists(st.sampled_from([b"\r\n", b"--", b"cu", b"x", b"\0"])).map(b"".join), st.integers(1, 50))
def test_a_form_reads_the_same_however_its_bytes_arrive(content, size):
    body = HEAD + content + b"\r\n--cut--\r\n"
    parts = read_parts(FORM["Content-Type"], (body[at : at + size] for at in range(0, len(body), size)))
    assert [(part.filename, b"".join(part.content)) for part in parts] == [("rows.jsonl", content)]


def test_a_refused_upload_says_why_and_leaves_nothing(make_site):
    site = make_site(max_upload_size="100kB")
    plain, ok = tarfile.REGTYPE, ("rows.jsonl", b"x")
    cases = [
        ({"files": {"file": ("big.jsonl", bytes(100_001))}}, 413, "100.0KB at most"),
        ({"content": iter([HEAD, bytes(200_000)]), "headers": FORM}, 413, "100.0KB at most"),
        ({"content": HEAD + b"half of it", "headers": FORM}, 400, "broke off"),
        ({"content": b"no form", "headers": FORM}, 400, "no multipart form"),
        ({"json": {}}, 415, "multipart/form-data"),
        ({"files": {"file": ("empty.jsonl", b"")}}, 400, "is empty"),
        ({"files": {"file": ("x" * 300, b"x")}}, 400, "255 bytes"),
        ({"files": {"upload": ok}}, 400, "'upload' is not supported"),
        ({"files": [("file", ok), ("file", ok)]}, 400, "one file at a time"),
        ({"files": [("file", ok), ("purpose", (None, "batch"))]}, 400, "'batch' is not supported"),
        ({"files": {"file": ("a.tar", b"no archive")}}, 400, "cannot be unpacked"),
        ({"files": {"file": ("a.tar", tar(("a", plain))[:513])}}, 400, "cannot be unpacked"),
        ({"files": {"file": ("a.tar", tar(("a", plain), ("b", plain))[:1024])}}, 400, "cut short or damaged"),
        ({"files": {"file": ("a.tar", tar(("a", plain), ("a/b", plain)))}}, 400, "both a file and a folder"),
        ({"files": {"file": ("a.tar", tar(("a", plain), ("../../b", plain)))}}, 400, "stay inside"),
        ({"files": {"file": ("a.tar", tar(("a", tarfile.SYMTYPE)))}}, 400, "no plain file"),
        ({"files": {"file": ("a.tar", tar(("a" * 70_000, plain)))}}, 400, "oversized header"),
    ]
    with site.http() as http:
        for request, status, message in cases:
            answer = http.post("/v1/files", **request)
            assert (answer.status_code, message in answer.text) == (status, True), answer.text
        assert http.get("/v1/files").json()["data"] == []
    assert stored(site) == []


def test_an_upload_is_stored_as_it_arrives_and_removed_when_its_connection_drops(site):
    with site.listening() as url:
        address = ("127.0.0.1", int(url.rpartition(":")[2]))
        head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['Content-Type']}\r\nContent-Length: "
        with socket.create_connection(address) as connection:
            connection.sendall(head.encode() + b"9000000\r\n\r\n" + HEAD + bytes(1_000_000))
            wait_until(lambda: sum(path.stat().st_size for path in stored(site)) > 900_000, 30)
        wait_until(lambda: not list((site.store.places.root / "files").local.iterdir()), 30)

        with socket.create_connection(address) as connection:
            connection.sendall(head.encode() + b"90000000000\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_what_a_killed_service_left_half_uploaded_or_half_deleted_is_swept(site):
    file, job_id = UploadRecord("file-1", "default", stored_name="rows.jsonl"), site.start()
    site.store.files.begin(file)
    site.store.places.content(file).write_bytes(b"half")
    site.succeed(job_id)
    site.store.jobs.mark_deleted(job_id)

    deletion.sweep(site.store)
    assert [path.name for path in stored(site)] == ["rows.jsonl"]
    deletion.sweep(site.store, time.time() + 3600)
    assert stored(site) == []


@pytest.mark.parametrize("storage", ["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def test_deleting_frees_storage_but_not_what_an_unfinished_job_needs(make_site, request, storage):
    site = make_site(storage=request.getfixturevalue("s3_bucket") if storage == "bucket" else None)
    with site.http() as http:
        archive = tar(("./config.json", tarfile.REGTYPE), ("./sub", tarfile.DIRTYPE), ("./sub/b", tarfile.REGTYPE))
        base = http.post("/v1/files", files={"file": ("base.tar", archive)}).json()["id"]
        with tarfile.open(fileobj=io.BytesIO(http.get(f"/v1/files/{base}/content").content)) as returned:
            assert {member.name: returned.extractfile(member).read() for member in returned} == {
                "config.json": b"abc",
                "sub/b": b"abc",
            }
        parent = site.start(model=base)
        assert http.delete(f"/v1/jobs/{parent}").status_code == 409
        site.succeed(parent)
        child = http.post("/v1/jobs", json=spec(model=f"job:{parent}")).json()["id"]

        for path in (f"/v1/files/{base}", f"/v1/jobs/{parent}"):
            answer = http.delete(path)
            assert (answer.status_code, answer.headers["x-should-retry"], child in answer.text) == (409, "false", True)
        http.post(f"/v1/jobs/{child}/cancel")
        for path in (f"/v1/files/{base}", f"/v1/jobs/{parent}", f"/v1/jobs/{child}"):
            assert http.delete(path).json()["deleted"]
            assert http.get(path).status_code == 404
    assert site.store.places.root.files() == {}
