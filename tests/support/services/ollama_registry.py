"""A registry of Ollama's models on loopback, to which the real Ollama can push and from which it can pull."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry:
    def __init__(self):
        self.manifests, self.blobs, self.uploads = {}, {}, []
        self.downloads = []  # the digest and the first byte of each, but for those of a header alone
        self.stall_on = None  # this blob stops half way, until `resume` is set
        self.drop_once = None  # this one's connection ends half way
        self.takes_ranges = True
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *accepted: _Handler(self, *accepted))
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def add(self, name, config=None, **layers):
        """Publishes `library/NAME:latest` without Ollama. A layer is a file, a text or a JSON value."""

        def stored(role, given):
            text = given if isinstance(given, str | Path) else json.dumps(given)
            content = text.read_bytes() if isinstance(text, Path) else text.encode()
            self.blobs[digest_of(content)] = content
            kind = f"application/vnd.ollama.image.{role}"
            return {"mediaType": kind, "digest": digest_of(content), "size": len(content)}

        manifest = {
            "config": stored("config", config or {}),
            "layers": [stored(*it) for it in layers.items()],
        }
        self.manifests[f"/v2/library/{name}/manifests/latest"] = json.dumps(manifest).encode()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, registry, *accepted):
        self.registry = registry
        super().__init__(*accepted)

    def do_GET(self):
        registry, digest = self.registry, self.path.rpartition("/")[2]
        if self.path in registry.manifests:
            self._answer(200, registry.manifests[self.path])
        elif digest not in registry.blobs:
            self._answer(404)
        elif self.command == "HEAD":
            self._answer(200, registry.blobs[digest])
        elif self.path.startswith("/v2/"):  # as the real one sends its clients to a CDN
            self._answer(307, Location=f"http://localhost:{registry.port}/cdn/{digest}")
        else:
            self._send_blob(digest)

    do_HEAD = do_GET

    def do_POST(self):
        self.registry.uploads.append(bytearray())
        self._answer(202, Location=f"{self.registry.url}/uploads/{len(self.registry.uploads) - 1}")

    def do_PATCH(self):
        self.registry.uploads[int(self.path.rpartition("/")[2])] += self._body()
        self._answer(202, Location=self.registry.url + self.path)

    def do_PUT(self):
        url = urlsplit(self.path)
        if "/manifests/" in url.path:
            self.registry.manifests[url.path] = self._body()
        else:
            content = bytes(self.registry.uploads[int(url.path.rpartition("/")[2])])
            assert [digest_of(content)] == parse_qs(url.query)["digest"]
            self.registry.blobs[digest_of(content)] = content
        self._answer(201)

    def _send_blob(self, digest):
        registry, asked = self.registry, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        whole = not (asked and asked[2])
        ranged = asked and registry.takes_ranges
        start, end = (int(asked[1]), int(asked[2]) + 1 if asked[2] else None) if ranged else (0, None)
        content = registry.blobs[digest][start:end]
        registry.downloads += [(digest, start)] if whole else []
        self._start(206 if ranged else 200, len(content), {})
        with suppress(ConnectionError):
            self.wfile.write(content[: len(content) // 2])
            if whole and digest == registry.drop_once:
                registry.drop_once = None
                return
            if whole and digest == registry.stall_on:
                registry.stalled.set()
                registry.resume.wait()
            self.wfile.write(content[len(content) // 2 :])

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, status, content=b"", **headers):
        self._start(status, len(content), headers)
        self.wfile.write(content if self.command != "HEAD" else b"")

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format, *args):
        """Keeps the tests' output clean."""
