"""A server with OpenAI's chat API, on 127.0.0.1. It writes a question about any room that a passage describes."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FACT = re.compile(r"Room (\w+) holds (\w+ lamps)\.")


def rooms(document, count=24):
    """A text in which each paragraph has a fact that is nowhere else."""
    rest = "The rain fell on the hills all that day, and nobody went out in it before dark."
    return "\n\n".join(f"Room {document}{n} holds {document}{n + 100} lamps. {rest}" for n in range(count))


def completion(content, ending="stop"):
    return 200, {
        "choices": [{"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": content}}]
    }


def honest(passage):
    found = FACT.search(passage)
    return completion(f"Question: What is in room {found[1]}?\nAnswer: {found[2]}." if found else "There is no room.")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(404, {})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        fault = next(self.server.faults, None)
        if fault != "hang up":
            self.reply(*fault or self.server.answer(request["messages"][-1]["content"]))

    def reply(self, status, value):
        self.server.headers.append(self.headers)
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            "Retry-After": 0.001,
        }.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving():
    """`faults` yields what takes the place of each reply in turn: a status with a body, "hang up", or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests, server.headers = [], []
        server.faults, server.answer = iter(()), honest
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
