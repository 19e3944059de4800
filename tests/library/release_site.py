"""A stand-in for the release site, which follows GitHub's API, and small engines to put on it."""

import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HELP = "-c, --ctx-size N\n-fit, --fit [on|off]\n-fa, --flash-attn [on|off]\n--mlock      lock it"
GPU = "  CUDA0: card (8192 MiB, 8000 MiB free)"


def server(devices="", help_text=HELP):
    cases = '--model) exec "$REAL_SERVER" "$@";; '
    cases += f'--help) echo "{help_text}";; --wait) echo; read _;; *) echo "{devices}";;'
    return f"#!/bin/sh\ncase $1 in {cases} esac\n"


def tar(files, top="llama-b11500/"):
    """A member is given by its text, or as a TarInfo."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            if isinstance(text, tarfile.TarInfo):
                archive.addfile(text)
            else:
                member = tarfile.TarInfo(top + name)
                member.size, member.mode = len(text.encode()), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


class ReleaseSite(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.pages, self.asked = f"http://127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, tag, nightly, archives):
        """As upstream does: the archives hang on a nightly, which the numbered release names."""
        self._release(nightly, archives)
        self.pages["/releases/latest"] = self._release(tag, {"nightly-tag.txt": f"{nightly}\n".encode()})

    def _release(self, tag, files):
        assets = []
        for name, content in files.items():
            self.pages[path := f"/download/{tag}/{name}"] = content
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            assets.append({"name": name, "digest": digest, "browser_download_url": f"{self.url}/moved{path}"})
        page = self.pages[f"/releases/tags/{tag}"] = json.dumps({"tag_name": tag, "assets": assets}).encode()
        return page


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        page, moved = self.server.pages.get(self.path), self.path.startswith("/moved")
        self.send_response(302 if moved else 404 if page is None else 200)
        self.send_header("Location", self.path.removeprefix("/moved"))
        self.send_header(
            "Content-Type", "text/html" if self.path.endswith("/") else "application/octet-stream"
        )
        self.send_header("Content-Length", str(len(page or b"")))
        self.end_headers()
        self.wfile.write(page or b"")

    def log_message(self, *_):
        pass
