import hashlib
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mixtune.errors import UserError
from mixtune.runs.base_model import context_limit, fetch, fingerprint, pin
from mixtune.runs.confinement import Confinement
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import ModelSpec, parse_spec

COMMIT = "c0ffee" * 6 + "abcd"
FILES = {
    "config.json": b'{"text_config": {"max_position_embeddings": 4096}}',
    "tokenizer.json": b"{}",
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}',
    "model-1.safetensors": b"first",
    "model-2.safetensors": b"second",
    "consolidated.safetensors": b"the same weights again",
    "pytorch_model.bin": b"and again",
    "onnx/config.json": b"{}",
}


class Hub(BaseHTTPRequestHandler):
    """Has `acme/open` and `acme/gated`. Like some mirrors, it serves files by their commit, but lists only `main`."""

    def do_GET(self):
        self.server.requests += 1
        repository, kind, revision, file = re.match(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/(\w+))?/?([^?]*)", self.path
        ).groups()
        if repository not in ("acme/open", "acme/gated"):
            return self.answer(404, error="RepoNotFound")
        if revision not in (None, "main") and (kind, revision) != ("resolve", COMMIT):
            return self.answer(404, error="RevisionNotFound")
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in FILES]
            return self.answer(200, json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode())
        if repository == "acme/gated":
            return self.answer(401, error="GatedRepo")
        if self.command == "GET":
            self.server.downloads.append(file)
        return self.answer(200, FILES[file])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.requests = [], 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        Location(tmp_path / "model" / name).write_bytes(content)
    return tmp_path / "model"


def at(path, **settings):
    return ModelSpec(path=str(path), **settings)


def test_a_hub_model_is_pinned_without_its_weights_which_come_once_in_one_format(hub):
    model = pin(at("acme/open"))
    assert (model.revision, context_limit(model)) == (COMMIT, 4096)
    assert sorted(hub.downloads) == ["config.json", "model.safetensors.index.json", "tokenizer.json"]
    hub.downloads.clear()
    assert fetch(model, weights=True) == fetch(model, weights=True)
    assert sorted(hub.downloads) == ["model-1.safetensors", "model-2.safetensors"]
    hub.requests = 0
    fetch(pin(model), weights=True)
    assert hub.requests == 0


def test_offline_a_filled_cache_serves_and_weights_that_it_lacks_are_not_called_absent(monkeypatch, tmp_path):
    def fetch_offline(**options):
        shutil.rmtree(tmp_path / "home", ignore_errors=True)  # As if another program had filled the cache.
        with monkeypatch.context() as offline:
            offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            return fetch(at("acme/open"), **options)

    with pytest.raises(UserError, match="could not be fetched from the Hub"):
        fetch_offline(weights=False)
    folder = fetch(at("acme/open"), weights=False)
    assert fetch_offline(weights=False) == folder
    with pytest.raises(UserError, match="could not be fetched from the Hub"):
        fetch_offline(weights=True)
    fetch(at("acme/open"), weights=True)
    assert fetch_offline(weights=True) == folder


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (at("acme/gated"), "gated model. Ask for access at https://huggingface.co/acme/gated, and set HF_TOKEN"),
        (at("acme/absent"), "acme/absent is neither a folder nor a model on the Hub"),
        (at("some/deep/folder"), "some/deep/folder is neither a folder nor"),
        (at("acme/open", revision="v9"), "has no revision 'v9'"),
        (at("/no/such/folder"), "/no/such/folder does not exist"),
        (at(__file__), "is a file"),
        (at("job:abc"), "only on the service"),
        (ModelSpec(factory="my:build"), "needs model.weights"),
    ],
)
def test_a_model_that_is_not_there_is_named(model, message):
    with pytest.raises(UserError, match=message):
        pin(model)


def test_a_copy_is_the_same_model_and_other_weights_are_not(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert fingerprint(at(copy)) == fingerprint(at(folder))
    (copy / "model-2.safetensors").write_bytes(b"SECOND")
    assert fingerprint(at(copy)) != fingerprint(at(folder))


@pytest.mark.slow
def test_workers_on_one_node_share_a_download_from_a_bucket_until_it_is_replaced(folder, s3_bucket, monkeypatch):
    Location(folder).copy_to(Location(s3_bucket))
    copied, copy_to = [], Location.copy_to
    monkeypatch.setattr(Location, "copy_to", lambda file, target: copied.append(file.name) or copy_to(file, target))
    with ThreadPoolExecutor(2) as pool:
        (local,) = set(pool.map(lambda _: fetch(at(s3_bucket), weights=True), range(2)))
    assert sorted(copied) == sorted(list(FILES)[:5])
    assert (local / "model-2.safetensors").read_bytes() == b"second"

    (Location(s3_bucket) / "model-2.safetensors").write_bytes(b"SECOND")
    assert (fetch(at(s3_bucket), weights=True) / "model-2.safetensors").read_bytes() == b"SECOND"


def test_a_run_passes_on_its_permission_to_run_code_unless_the_service_forbids_it(folder, tmp_path, monkeypatch):
    run = RunFolder(Location(tmp_path / "run"))
    model = {"path": "acme/open", "trust_remote_code": True}
    run.write_spec(parse_spec({"model": model, "sources": [{"name": "a", "path": "a.jsonl"}]}))
    with pytest.raises(UserError, match="has no model yet"):
        pin(at(run))
    Location(folder).copy_to(run.model)
    assert pin(at(run)).trust_remote_code
    assert pin(at(run.model)).trust_remote_code
    assert not pin(at(folder)).trust_remote_code

    monkeypatch.setenv(*Confinement(allowed=(str(run),)).as_environment().popitem())
    assert not pin(at(run)).trust_remote_code


def test_a_models_files_cannot_lead_outside_what_the_service_allows(folder, tmp_path, monkeypatch):
    upload = tmp_path / "upload"
    upload.mkdir()
    monkeypatch.setenv(*Confinement(allowed=(str(upload),)).as_environment().popitem())
    (upload / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    with pytest.raises(UserError, match="may not read"):
        pin(at(upload))

    (upload / "config.json").write_text("{}")
    (upload / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model/model-1.safetensors"}}')
    with pytest.raises(UserError, match="not in the model's own folder"):
        fetch(at(upload), weights=True)
