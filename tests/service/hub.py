"""A Hub on loopback with one private model, which speaks as much of the real one's protocol as a download needs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "red/private"
_COMMIT = "c" * 40


class PrivateHub(ThreadingHTTPServer):
    """Only `readers` may see the model. `tokens` gets that of every request for it, or None.

    Whatever is under `/open/` redirects to the model's address.
    """

    def __init__(self, folder, *readers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.readers, self.tokens = readers, []
        self.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if MODEL in path:
            self.server.tokens.append(token)
        if path == "/api/whoami-v2":
            self.answer(200, b"{}")
        elif path.startswith("/open/"):
            self.answer(302, b"", {"Location": f"/{MODEL}/closed.jsonl"})
        elif token not in self.server.readers or MODEL not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(file), "oid": _oid(file)} for name, file in files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            info = {"id": MODEL, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif file := files.get(path.rpartition("/")[2]):
            self.answer(200, file, {"ETag": f'"{_oid(file)}"', "X-Repo-Commit": _COMMIT})
        else:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": _COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
