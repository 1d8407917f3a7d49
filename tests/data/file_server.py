"""A loopback web server for a folder. It also answers as the Hugging Face Hub does, for the dataset `owner/name`."""

import json
import re
import threading
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
DATASET = "hf://datasets/owner/name"


class FileServer(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card = {}
        self.listed = set()
        self.redirects = {}
        self.honours_range = True
        self.drop_after = None
        """Hang up after this many bytes of each answer, for as many answers as `drops` says."""
        self.drops = 0
        self.limited = {}
        """For a part of a path, how many requests are answered with the Hub's rate limit."""
        self.requests = []
        """The path and first byte of each request."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Readers hang up in mid-file all the time."""


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        server.requests.append((path, start))
        if limit := next((part for part, left in server.limited.items() if left and part in path), None):
            server.limited[limit] -= 1
            self._answer(429, RateLimit='"api";r=0;t=299', RateLimit_Policy='"fixed window";"api";q=500;w=300')
        elif path in server.redirects:
            self._answer(302, Location=server.redirects[path])
        elif path.startswith("/api/"):
            self._hub_api(path)
        elif found := re.fullmatch(f"/datasets/owner/name/resolve/{COMMIT}(/.*)", path):
            self._answer(302, Location=found[1])
        elif (file := server.folder / path.lstrip("/")).is_file():
            self._send_file(file, start if server.honours_range else 0)
        else:
            super().do_GET()

    def do_POST(self):
        self.form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def _hub_api(self, path):
        route = r"/api/datasets/owner/name(?:/(revision|tree|paths-info)/(refs/convert/parquet|\w+)(?:/(.*))?)?"
        folder = self.server.folder
        if not (found := re.fullmatch(route, path)):
            self._answer(404, X_Error_Code="RepoNotFound")
        elif found[2] not in (None, "main", "refs/convert/parquet", COMMIT):
            self._answer(404, X_Error_Code="RevisionNotFound")
        elif found[1] == "paths-info":
            self._list(folder / name for name in self.form["paths"])
        elif found[1] == "tree" and (below := folder / (found[3] or "")).is_dir():
            self._list(sorted(below.glob("**/*" if "recursive=true" in self.path.lower() else "*")))
        elif found[1] == "tree":
            self._answer(404, X_Error_Code="EntryNotFound")
        else:
            self._answer(200, json.dumps({"id": "owner/name", "sha": COMMIT, "cardData": self.server.card}).encode())

    def _list(self, paths):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "oid": "0",
                "size": path.stat().st_size,
                "path": str(path.relative_to(self.server.folder)),
            }
            for path in paths
            if path.exists()
        ]
        self.server.listed.update(entry["path"] for entry in entries)
        self._answer(200, json.dumps(entries).encode())

    def _send_file(self, file, start):
        size, count = file.stat().st_size, None
        if start:
            self._answer(206, Content_Length=size - start, Content_Range=f"bytes {start}-{size - 1}/{size}")
        else:
            self._answer(200, Content_Length=size)
        if self.server.drops:
            self.server.drops, count = self.server.drops - 1, self.server.drop_after
        with file.open("rb") as content, suppress(ConnectionError):
            self.connection.sendfile(content, start, count)
