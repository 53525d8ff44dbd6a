"""A stand-in for the Hugging Face hub on loopback, which serves folders and notes what it is asked."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub:
    def __init__(self):
        self.commits = {}  # from (repository, commit) to a folder
        self.refs = {}  # from (repository, branch or tag) to a commit
        self.requests = []
        self.downloads = []
        self.cut_off = set()
        self.refusal = None  # a status and headers, for every request
        self.token = None  # that every request must bear
        self.is_mirror = False  # a mirror's 404 gives no reason
        self.moved = {}  # from a repository's old name to its new one
        self.aliases = {}  # from a commit to the one that is served in its place
        self.faults = {}  # from (method, file) to a status and headers
        self.stalls = set()  # files that get no answer
        self.closing = threading.Event()

    def publish(self, repository, folder, ref="main"):
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit], self.refs[repository, ref] = folder, commit
        return commit

    def answer(self, method, path, authorization):
        self.requests.append(path)
        status, headers, body = self._answer(method, path, authorization)
        return status, {} if self.is_mirror and status == 404 else headers, body

    def _answer(self, method, path, authorization):
        if self.refusal:
            return *self.refusal, b""
        route = re.fullmatch(r"(?:/api/models)?/(.+?)/(resolve|tree)/([^/?]+)/?([^?]*).*", path)
        repository, action, revision, name = map(unquote, route.groups())
        if self.token and authorization != f"Bearer {self.token}":
            return 401, {}, b""
        if repository in self.moved:
            return 307, {"Location": path.replace(repository, self.moved[repository])}, b""
        if name in self.stalls:
            self.closing.wait(1)
            return 504, {}, b""
        if (method, name) in self.faults:
            return *self.faults[method, name], b""
        if (repository, "main") not in self.refs:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.refs.get((repository, revision), self.aliases.get(revision, revision))
        if (repository, commit) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        folder = self.commits[repository, commit]
        if action == "tree":
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": commit}
                for file in folder.iterdir()
            ]
            return 200, {}, json.dumps(files).encode()
        if not (folder / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET" and name in self.cut_off:
            return 400, {}, b""
        if method == "GET":
            self.downloads.append(name)
        content = (folder / name).read_bytes()
        etag = f'"{hashlib.sha1(content).hexdigest()}"'
        return 200, {"X-Repo-Commit": commit, "ETag": etag}, content


@contextmanager
def serving(hub):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, headers, body = hub.answer(
                self.command, self.path, self.headers["Authorization"]
            )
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
        hub.closing.set()
        server.shutdown()
