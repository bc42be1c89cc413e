"""A model hub on loopback, for the real client. It takes pushes, and fails on request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by id, then by branch or commit: (commit, files)
        self.failing = {}  # a status, by a part of the path. The empty string fails everything.

    def push(self, repo, folder, branch="main"):
        """Make the folder's files the branch's newest commit, and return that."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        revisions = self.repos.setdefault(repo, {})
        commit = hashlib.sha1(f"{repo}{len(revisions)}".encode()).hexdigest()
        revisions[branch] = revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if status := next((status for part, status in self.server.failing.items() if part in path), None):
            return self._send(status)
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["repo"] not in self.server.repos:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.repos[asked["repo"]].get(asked["revision"] or "main", (None, None))
        if commit is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if asked["kind"] == "resolve":
            if (name := asked["name"]) not in files:
                return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name])
        if asked["kind"] == "tree":
            reply = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
        else:
            reply = {"id": asked["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._send(200, body=json.dumps(reply).encode())

    do_HEAD = do_GET

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
