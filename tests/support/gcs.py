"""A GCS emulator (gcp-storage-emulator) on loopback, at the address that conftest.py put in the environment."""

import os
import subprocess
import sys
import urllib.request
from urllib.parse import urlsplit

from tests.support.programs import require, wait_until

# Its own command answers one request at a time, and pyarrow holds one download open while it starts the next.
_ON_THREADS = """
import http.server
http.server.HTTPServer = http.server.ThreadingHTTPServer
http.server.HTTPServer.handle_error = lambda *hung_up: None
from gcp_storage_emulator.__main__ import main
main()
"""


class GcsServer:
    bucket = "tests"

    def __enter__(self):
        self.url = os.environ["STORAGE_EMULATOR_HOST"]
        require("gcp-storage-emulator")
        options = ["--host=127.0.0.1", f"--port={urlsplit(self.url).port}", f"--default-bucket={self.bucket}"]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _ON_THREADS, "start", "--in-memory", "--quiet", *options]
        )
        try:
            wait_until(self._answers, what="the GCS emulator")
        except BaseException:
            self.__exit__()
            raise
        return self

    def _answers(self):
        try:
            urllib.request.urlopen(self.url).close()
        except OSError:
            return False
        return True

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()
