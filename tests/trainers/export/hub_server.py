"""A Hub on loopback that takes commits, with large files by Git LFS, and serves them again."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITER, READER, OWNER = "hf_writes", "hf_reads", "acme"

_ROUTE = re.compile(r"(?:/api/models)?/([\w-]+/[\w-]+)(?:\.git)?(?:/([\w-]+))?(?:/([^/]+))?(?:/(.*))?")


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def commit(self):
        return _oid(repr(sorted((name, _oid(content)) for name, content in self.files.items())).encode())


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large = {}, {}
        self.received = b""
        """Every request's body, with the files of commits decoded."""
        self.failing = None
        """A part of the paths that are answered with an error."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received += body
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.failing and hub.failing in path:
            self.answer(400, {"error": f"Out of order for {token}"})
        elif path.startswith("/large/"):
            hub.large[hashlib.sha256(body).hexdigest()] = body
            self.answer(200, {})
        elif path == "/api/validate-yaml":
            self.answer(200, {})
        elif path == "/api/repos/create":
            self.create(json.loads(body), token)
        elif (route := _ROUTE.fullmatch(path)) and (repository := hub.repositories.get(route[1])):
            if repository.private and token not in (WRITER, READER):
                self.answer(401, {}, X_Error_Code="RepoNotFound")
            elif route[2] in ("auth-check", "preupload", "info", "commit"):
                self.write(route[1], repository, route[2], body, token)
            else:
                self.read(route[1], repository, route[2], route[4])
        else:
            self.answer(404, {}, X_Error_Code="RepoNotFound")

    do_HEAD = do_POST = do_PUT = do_GET

    def create(self, asked, token):
        name, repositories = f"{asked['organization']}/{asked['name']}", self.server.repositories
        if token != WRITER or asked["organization"] != OWNER:
            return self.answer(403 if token in (WRITER, READER) else 401, {"error": "You don't have the rights"})
        status = 409 if name in repositories else 200
        repositories.setdefault(name, Repository(asked.get("visibility") == "private", {".gitattributes": b"*"}))
        return self.answer(status, {"url": f"{self.server.url}/{name}"})

    def write(self, name, repository, action, body, token):
        hub = self.server
        if token != WRITER or not name.startswith(f"{OWNER}/"):
            self.answer(403, {"error": "You have read access only"})
        elif action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ("lfs" if path.endswith((".safetensors", ".gguf")) else "regular" for path in paths)
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
            self.answer(200, {"files": files})
        elif action == "info":
            upload = {"actions": {"upload": {"href": f"{hub.url}/large/"}}}
            objects = [one | ({} if one["oid"] in hub.large else upload) for one in json.loads(body)["objects"]]
            self.answer(200, {"transfer": "basic", "objects": objects})
        elif action == "commit":
            for change in map(json.loads, body.splitlines()):
                kind, value = change["key"], change["value"]
                if kind == "file":
                    repository.files[value["path"]] = base64.b64decode(value["content"])
                    hub.received += repository.files[value["path"]]
                elif kind == "lfsFile":
                    repository.files[value["path"]] = hub.large[value["oid"]]
                elif kind == "deletedFile":
                    del repository.files[value["path"]]
            commit = repository.commit
            self.answer(200, {"commitOid": commit, "commitUrl": f"{hub.url}/{name}/commit/{commit}"})
        else:
            self.answer(200, {})

    def read(self, name, repository, action, file):
        files, commit = repository.files, repository.commit
        if action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(one), "oid": _oid(one)} for path, one in files.items()
            ]
            self.answer(200, [] if file else entries)
        elif action != "resolve":
            tags = re.findall(r"^tags: \[(\w+)\]", files.get("README.md", b"").decode(), re.MULTILINE)
            siblings = [{"rfilename": path} for path in files]
            self.answer(
                200, {"id": name, "sha": commit, "private": repository.private, "tags": tags, "siblings": siblings}
            )
        elif file in files:
            self.answer(200, files[file], ETag=f'"{_oid(files[file])}"', X_Repo_Commit=commit)
        else:
            self.answer(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    def answer(self, status, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
