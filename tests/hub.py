"""A stand-in for the Hub, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import HfApi, constants
from huggingface_hub.utils import _http

OLD, NEW = "a" * 40, "b" * 40


@dataclass
class Hub:
    """Every id serves the folder of the commit that `branch` points to. `failing` gives a file's name a status."""

    commits: dict = field(default_factory=dict)
    branch: str = OLD
    failing: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)
    tokens: set = field(default_factory=set)
    after_sending: object = lambda path: None

    def answer(self, path):
        """The status, the headers and the body."""
        if path.startswith("/api/"):
            return self._describe(path.partition("?")[0].split("/")[5:])
        *_, revision, name = path.partition("?")[0].split("/")
        commit = revision if revision in self.commits else self.branch
        if status := self.failing.get(name):
            return status, {"X-Error-Code": "GatedRepo"} if status == 401 else {}, b""
        if not (file := self.commits[commit] / name).is_file():
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        return (
            200,
            {"X-Repo-Commit": commit, "ETag": hashlib.sha256(file.read_bytes()).hexdigest()},
            file.read_bytes(),
        )

    def _describe(self, asked):
        if asked[:1] != ["tree"]:
            commit = asked[1] if asked[1:] and asked[1] in self.commits else self.branch
            return 200, {}, json.dumps({"id": "some/model", "sha": commit, "tags": []}).encode()
        if len(asked) > 2:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        files = self.commits[asked[1] if asked[1] in self.commits else self.branch].iterdir()
        listed = [
            {"type": "file", "path": one.name, "size": one.stat().st_size, "oid": "0" * 40}
            for one in files
        ]
        return 200, {}, json.dumps(listed).encode()


@contextmanager
def serving(cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(self.path)
            if "/resolve/" in self.path:
                hub.tokens.add(self.headers.get("Authorization"))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            if "/resolve/" in self.path:
                hub.sent.append(self.path)
                hub.after_sending(self.path)
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = (
            endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        with (
            mock.patch.multiple(constants, **settings),
            mock.patch("transformers.utils.hub._hf_api", HfApi(endpoint)),
            mock.patch.object(
                _http, "time", mock.Mock(wraps=_http.time, sleep=lambda _: None)
            ),  # it retries at once
        ):
            try:
                yield hub
            finally:
                server.shutdown()
