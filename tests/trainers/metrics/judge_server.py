"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def longer_wins(shown):
    return f"Not [[TIE]], but [[{'A' if len(shown['A']) > len(shown['B']) else 'B'}]]"


@contextmanager
def judge_server(reply=longer_wins):
    """`reply` gives the judge's words, a whole body as bytes, or a status. Yields the URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            said = reply(json.loads(body["messages"][-1]["content"]))
            status, said = (said, str(self.headers["Authorization"])) if isinstance(said, int) else (200, said)
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                wrapped = {"choices": [{"message": {"content": said}}]}
                self.wfile.write(said if isinstance(said, bytes) else json.dumps(wrapped).encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
