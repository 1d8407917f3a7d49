"""Telling "no answer" from "no such job", against a loopback server that answers as told."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mixtune_service.scheduler.cluster import ClusterUnavailable
from mixtune_service.scheduler.ray_http import Address, RayHttp


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.answer is None:
            time.sleep(1)
            return
        status, text = self.server.answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def dashboard():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def ask(dashboard, answer):
    dashboard.answer = answer
    address = Address(f"http://127.0.0.1:{dashboard.server_port}", None)
    return RayHttp(lambda: address, "python", timeout=5 if answer else 0.1).job("job-1")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "does not answer"),
        ((404, "default backend - 404"), "answers 404"),
        ((500, "Traceback:\nGCS is down"), "GCS is down"),
        ((200, "<html>Sign in</html>"), "answers 200"),
        ((403, "Forbidden"), "RAY_AUTH_TOKEN"),
    ],
)
def test_anything_but_rays_own_word_says_nothing_about_the_job(dashboard, answer, message):
    with pytest.raises(ClusterUnavailable, match=message):
        ask(dashboard, answer)


def test_rays_own_404_means_that_the_job_is_unknown(dashboard):
    assert ask(dashboard, (404, "Job job-1 does not exist")) is None
