"""An OpenAI-compatible server on loopback that writes as a model might, also wrongly."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def plausible(asked):
    if asked.endswith("Yes or No."):
        return "No." if "Answer: It costs 7" in asked else "Yes"
    if asked.startswith("Question: "):
        question = asked.removeprefix("Question: ")
        return f"Here are two:\n1. Please, {question}\n2. Where is Peru?\n- Which boat?\n3. Tell me: {question}"
    if found := re.search(r"Boat (\w+) costs (\d+)", asked):
        boat, price = found.groups()
        return (
            f"<think>Q: Hm?\nA: So.</think>**Q1:** What does boat {boat} cost?\n**A1:** Boat {boat} costs {price}.\n\n"
            f"Q: How long is boat {boat}?\nA: It is 99 metres long.\n"
            f"Q: What is it that boat {boat} costs?\nA: It costs 7.\n"
            f"Q: What does the passage say?\nA: Boat {boat} costs {price}."
        )
    return f"Said to {asked}"


@contextmanager
def writer_server(reply=plausible):
    """`reply` gets the last message, and gives words, words with a finish reason, or a status."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            body["key"], said = self.headers["Authorization"], reply(body["messages"][-1]["content"])
            text, reason = said if isinstance(said, tuple) else (said, "stop")
            with suppress(OSError):
                self.send_response(said if isinstance(said, int) else 200)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(
                    json.dumps({"choices": [{"message": {"content": text}, "finish_reason": reason}]}).encode()
                )

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "big"}, requests
        finally:
            server.shutdown()
