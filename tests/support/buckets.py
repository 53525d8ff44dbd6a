"""Servers on loopback that stand in for S3 endpoints."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def listener():
    """Answers 404 to everything. Gives its host, and the list of requests that it has had."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.path)
            self.send_response(404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def options_for(host):
    return f"?endpoint_override={host}&scheme=http&region=us-east-1"


def put(system, files, bucket="bucket"):
    for name, content in files.items():
        with system.open_output_stream(f"{bucket}/{name}", compression=None) as file:
            file.write(content)
