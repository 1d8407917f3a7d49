"""A GCS emulator (gcp-storage-emulator) on loopback, at the address that conftest.py put in the environment."""

import os
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.programs import require, wait_until

# Its own command answers one request at a time, and pyarrow holds one download open while it starts the next.
_ON_THREADS = """
import http.server, pathlib, sys, time
http.server.HTTPServer = http.server.ThreadingHTTPServer
http.server.HTTPServer.handle_error = lambda *hung_up: None
held, parse = pathlib.Path(sys.argv.pop(1)), http.server.BaseHTTPRequestHandler.parse_request
def parse_and_wait(request):
    parsed = parse(request)
    while parsed and (text := held.read_text()) and text in request.path:
        time.sleep(0.05)
    return parsed
http.server.BaseHTTPRequestHandler.parse_request = parse_and_wait
from gcp_storage_emulator.__main__ import main
main()
"""


class GcsServer:
    bucket = "tests"

    def __enter__(self):
        self.url = os.environ["STORAGE_EMULATOR_HOST"]
        require("gcp-storage-emulator")
        options = ["--host=127.0.0.1", f"--port={urlsplit(self.url).port}", f"--default-bucket={self.bucket}"]
        self._held = tempfile.NamedTemporaryFile(buffering=0)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _ON_THREADS, self._held.name, "start", "--in-memory", "--quiet", *options]
        )
        try:
            wait_until(self._answers, what="the GCS emulator")
        except BaseException:
            self.__exit__()
            raise
        return self

    @contextmanager
    def holding(self, text):
        """Requests with `text` in their URL get no answer until the end."""
        os.pwrite(self._held.fileno(), text.encode(), 0)
        try:
            yield
        finally:
            self._held.truncate(0)

    def _answers(self):
        try:
            urllib.request.urlopen(self.url).close()
        except OSError:
            return False
        return True

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()
        self._held.close()
