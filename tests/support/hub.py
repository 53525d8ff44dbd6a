"""A stand-in for the Hugging Face hub on loopback, which serves folders and notes what it is asked."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub:
    def __init__(self):
        self.commits = {}  # from (repository, commit) to a folder
        self.heads = {}
        self.requests = []
        self.downloads = []
        self.cut_off = set()

    def publish(self, repository, folder):
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit], self.heads[repository] = folder, commit
        return commit

    def answer(self, method, path):
        self.requests.append(path)
        repository, _, rest = path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        if repository == "locked/model":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if repository not in self.heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.heads[repository] if revision == "main" else revision
        if (repository, commit) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        file = self.commits[repository, commit] / name
        if not file.is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET" and name in self.cut_off:
            return 400, {}, b""
        if method == "GET":
            self.downloads.append(name)
        content = file.read_bytes()
        return (
            200,
            {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'},
            content,
        )


@contextmanager
def serving(hub):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, headers, body = hub.answer(self.command, self.path)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
