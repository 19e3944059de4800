"""A revision whose weights are not downloaded: each file is its header, and then a hole of the right size."""

from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from gateway.core.model import OnProgress
from gateway.library.models.container import MAX_HEADER_BYTES, CopyingStream, read_past_header
from gateway.library.models.hub import Revision, explained
from gateway.library.models.source import is_gguf
from gateway.library.models.vetting import capped

_SECONDS = 30


class HollowRevision(Revision):
    def cost(self, name: str) -> int:
        return min(self.sizes[name], MAX_HEADER_BYTES)

    def download(self, name: str, folder: Path, report: OnProgress | None = None) -> Path:
        if name in self.cached or not (is_gguf(name) or name.endswith(".safetensors")):
            return super().download(name, folder, report)
        url, path = hf_hub_url(self.repository, name, revision=self.commit), folder / name
        headers = build_hf_headers() | {"Range": f"bytes=0-{self.cost(name) - 1}"}
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            explained(self.repository),
            get_session().stream("GET", url, headers=headers, timeout=_SECONDS, follow_redirects=True) as got,
            path.open("wb") as file,
        ):
            hf_raise_for_status(got)
            start = CopyingStream(got.iter_bytes(), file)
            if is_gguf(name):
                with capped():
                    read_past_header(start, self.sizes[name])
            else:
                start.read(min(int.from_bytes(start.read(8), "little"), MAX_HEADER_BYTES))
            file.truncate(self.sizes[name])
        return path
