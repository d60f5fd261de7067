"""A stand-in for the Hub, on loopback."""

import hashlib
import json
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import HfApi, constants
from huggingface_hub.utils import _http

OLD = "a" * 40
NEW = "b" * 40
NOT_FOUND = {"X-Error-Code": "EntryNotFound"}


@dataclass
class Hub:
    """Every id serves the folder of the commit that `branch` points to.

    `failing` gives a file's name the status to answer with. `sent` and `tokens` record the files
    that were downloaded, and the authorizations that came with requests for files.
    """

    commits: dict = field(default_factory=dict)
    branch: str = OLD
    failing: dict = field(default_factory=dict)
    is_gated: bool = False
    sent: list = field(default_factory=list)
    tokens: set = field(default_factory=set)
    after_sending: Callable[[str], None] = lambda path: None

    def answer(self, url):
        """The status, the headers and the body."""
        steps = url.partition("?")[0].split("/")
        if not url.startswith("/api/"):
            *_, revision, name = steps
            return self._file(self._commit(revision), name)
        match steps[5:]:  # what follows /api/models/owner/name
            case ["tree", revision]:
                return self._listing(self._commit(revision))
            case ["tree", *_]:  # there are no subfolders
                return 404, NOT_FOUND, b""
            case [_, revision, *_]:
                return self._description(self._commit(revision))
        return self._description(self.branch)

    def _commit(self, revision):
        return revision if revision in self.commits else self.branch

    def _file(self, commit, name):
        if self.is_gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name in self.failing:
            return self.failing[name], {}, b""
        path = self.commits[commit] / name
        if not path.is_file():
            return 404, NOT_FOUND | {"X-Repo-Commit": commit}, b""
        content = path.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content

    def _listing(self, commit):
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40}
            for path in self.commits[commit].iterdir()
        ]
        return 200, {}, json.dumps(files).encode()

    def _description(self, commit):
        return 200, {}, json.dumps({"id": "some/model", "sha": commit, "tags": []}).encode()


class Handler(BaseHTTPRequestHandler):
    def __init__(self, hub, *args):
        self.hub = hub
        super().__init__(*args)

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        body = self._send_headers()
        if "/resolve/" in self.path:
            self.hub.sent.append(self.path)
            self.hub.after_sending(self.path)
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    def _send_headers(self):
        """Returns the body that belongs to them."""
        status, headers, body = self.hub.answer(self.path)
        if "/resolve/" in self.path:
            self.hub.tokens.add(self.headers.get("Authorization"))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


@contextmanager
def serving(cache):
    """A `Hub` that the Hub library and transformers talk to, with `cache` as their cache."""
    hub = Hub()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, hub)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
        }
        no_waiting_to_retry = mock.Mock(wraps=_http.time, sleep=lambda _: None)
        with (
            mock.patch.multiple(constants, **settings),
            mock.patch("transformers.utils.hub._hf_api", HfApi(endpoint)),
            mock.patch.object(_http, "time", no_waiting_to_retry),
        ):
            try:
                yield hub
            finally:
                server.shutdown()
