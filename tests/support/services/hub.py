"""A stand-in for the Hugging Face hub on loopback. Point HF_ENDPOINT at its `url`.

with Hub() as hub:
    hub.add("owner/repo", {"model-Q8_0.gguf": path_or_bytes})
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
"""

import hashlib
import json
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(/tree/main)?")  # as a mirror, it lists no commit
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


@dataclass(frozen=True)
class _Repository:
    files: dict[str, bytes]
    commit: str
    gated: bool


class Hub:
    def __init__(self) -> None:
        self.requests: list[str] = []  # every path asked for
        self.downloads: list[str] = []  # the files whose content was asked for
        self.headers: list[str] = []  # and those of which only the start was
        self.stall_on: str | None = None  # this file stops half way, until `resume` is set
        self.sizes: dict[str, int] = {}  # listed in place of the true ones
        self.stalled = threading.Event()
        self.resume = threading.Event()
        self.repositories: dict[str, _Repository] = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *accepted: _Handler(self, *accepted))
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def add(self, repository: str, files: Mapping[str, bytes | Path], *, gated: bool = False) -> None:
        contents = {
            name: data.read_bytes() if isinstance(data, Path) else data for name, data in files.items()
        }
        commit = hashlib.sha1(b"".join(contents.values())).hexdigest()
        self.repositories[repository] = _Repository(contents, commit, gated)

    def add_start_of(self, repository: str, name: str, file: Path, size: int) -> None:
        """Lists the file at its whole size, but only so much of it can be had."""
        with file.open("rb") as stream:
            self.add(repository, {name: stream.read(size)})
        self.sizes[name] = file.stat().st_size

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, hub: Hub, *accepted) -> None:
        self.hub = hub
        super().__init__(*accepted)

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        self.hub.requests.append(path)
        route = _API.fullmatch(path) or _FILE.fullmatch(path)
        repository = self.hub.repositories.get(route[1]) if route else None
        if repository is None:
            self._refuse(404, "RepoNotFound")
        elif route.re is _API:
            self._describe(route[1], repository, tree=bool(route[2]))
        elif repository.gated:
            self._refuse(403, "GatedRepo")
        elif route[2] not in repository.files:
            self._refuse(404, "EntryNotFound")
        else:
            self._send_file(route[2], repository)

    do_HEAD = do_GET

    def _describe(self, name: str, repository: _Repository, *, tree: bool) -> None:
        files = [
            {
                "type": "file",
                "path": path,
                "size": self.hub.sizes.get(path, len(data)),
                "oid": hashlib.sha1(data).hexdigest(),
            }
            for path, data in repository.files.items()
        ]
        body = json.dumps(files if tree else {"id": name, "sha": repository.commit}).encode()
        self._start(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)

    def _send_file(self, name: str, repository: _Repository) -> None:
        data = repository.files[name]
        etag = hashlib.sha256(data).hexdigest()
        self._start(200, len(data), {"X-Repo-Commit": repository.commit, "ETag": f'"{etag}"'})
        if self.command == "HEAD":
            return
        only_header = self.headers.get("Range", "").startswith("bytes=0-")
        (self.hub.headers if only_header else self.hub.downloads).append(name)
        with suppress(ConnectionError):
            self.wfile.write(data[: len(data) // 2])
            if name == self.hub.stall_on and not only_header:
                self.hub.stalled.set()
                self.hub.resume.wait()
            self.wfile.write(data[len(data) // 2 :])

    def _refuse(self, status: int, code: str) -> None:
        self._start(status, 0, {"X-Error-Code": code})

    def _start(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """Keeps the tests' output clean."""
