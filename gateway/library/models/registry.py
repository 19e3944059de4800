"""The worker's job for a model of Ollama's registry: its manifest, and each blob by its digest."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

import httpx2

from gateway.core.errors import Code, GatewayError
from gateway.core.model import OnProgress, Progress
from gateway.library.disk import check_space, publish, write
from gateway.library.engines.archive import digest, reaching
from gateway.library.failure import unavailable
from gateway.library.models.container import MAX_HEADER_BYTES, CopyingStream, read_past_header
from gateway.library.models.modelfile import check_usable
from gateway.library.models.ollama_store import (
    HOST,
    MAX_TEXT,
    Blob,
    Modelfile,
    OllamaName,
    OllamaStore,
    blobs_of,
)
from gateway.library.models.vetting import capped, vetted

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_GGUFS = ("model", "projector")
_MAX_LAYERS = 32


def pull(
    scratch: Path,
    report: OnProgress,
    *,
    name: str,
    folder: str,
    server: str | None,
    hollow: bool,
    templated: bool,
) -> None:
    """If `hollow`, only headers are fetched. `templated` says that the config gives it a chat template."""
    model, store, preview = OllamaName.parse(name), OllamaStore(Path(folder)), OllamaStore(scratch)
    registry = _Repository.of(model, report)
    manifest, blobs = registry.manifest(model)

    def check(found: OllamaStore) -> None:
        if not (modelfile := found.read(model)):
            raise unavailable(f"{model} was removed during its download. Try again.")
        check_usable(modelfile, vetted(modelfile.weights, server) if modelfile.weights else None, templated)
        if modelfile.projector:
            vetted(modelfile.projector, None)

    theirs = OllamaStore.usual()
    if theirs.has(model):  # which is being brought up to date
        if {*blobs} == {*theirs.blobs(model)} and not store.has(model):
            return
        for blob in {*blobs} & {*theirs.blobs(model)}:
            store.borrow(blob, theirs)
    # What cannot be served is refused before its weights are downloaded.
    preview.blob(blobs[0].digest).parent.mkdir()
    for blob in blobs:
        if store.holds(blob):
            preview.blob(blob.digest).symlink_to(store.blob(blob.digest))
        elif blob.role in _GGUFS or blob.size > MAX_TEXT:
            registry.download_header(blob, preview.blob(blob.digest))
        else:
            registry.download(blob, preview)
    write(preview.manifest(model), manifest)
    check(preview)
    missing = [blob for blob in blobs if not store.holds(blob)]
    if hollow:
        for blob in missing:
            publish(preview.blob(blob.digest), store.blob(blob.digest))
    else:
        begun = sum(path.stat().st_size for each in missing if (path := store.partial(each.digest)).exists())
        check_space(model, scratch, sum(blob.size for blob in missing) - begun)
        if not store.has(model):  # so that a removal finds what has come so far, and spares what is shared
            write(store.manifest(model), manifest)
        for blob in missing:
            registry.download(blob, store)
    write(store.manifest(model), manifest)


@dataclass(frozen=True)
class _Repository:
    client: httpx2.Client
    url: str
    report: OnProgress

    @classmethod
    def of(cls, name: OllamaName, report: OnProgress) -> "_Repository":
        mirror = os.environ.get("LLAMA_GATEWAY_OLLAMA_REGISTRY") if name.host == HOST else None
        url = f"{(mirror or f'https://{name.host}').rstrip('/')}/v2/{name.namespace}/{name.model}"
        timeout, plain = httpx2.Timeout(60, connect=10), {"Accept-Encoding": "identity"}
        return cls(httpx2.Client(follow_redirects=True, timeout=timeout, headers=plain), url, report)

    def manifest(self, name: OllamaName) -> tuple[bytes, list[Blob]]:
        url = f"{self.url}/manifests/{name.tag}"
        with reaching(url), self.client.stream("GET", url, headers={"Accept": _MANIFEST}) as answer:
            if answer.status_code == 404:
                raise GatewayError(Code.MODEL_NOT_FOUND, f"Ollama's registry has no model {name}.")
            text = next(answer.raise_for_status().iter_raw(MAX_TEXT), b"")
            blobs = list({blob.digest: blob for blob in blobs_of(text)}.values())
        if len(blobs) > _MAX_LAYERS:  # a tensor in each
            check_usable(Modelfile(None))
        return text, blobs

    def download_header(self, blob: Blob, path: Path) -> None:
        """The rest of the file is a hole."""
        url, start = f"{self.url}/blobs/{blob.digest}", {"Range": f"bytes=0-{MAX_HEADER_BYTES - 1}"}
        with reaching(url), self.client.stream("GET", url, headers=start) as answer, path.open("wb") as file:
            with capped():
                read_past_header(CopyingStream(answer.raise_for_status().iter_raw(), file), blob.size)
            file.truncate(blob.size)

    def download(self, blob: Blob, store: OllamaStore) -> None:
        """Goes on from where an earlier download stopped."""
        partial = store.partial(blob.digest)
        partial.parent.mkdir(parents=True, exist_ok=True)
        with store.lock(blob.digest).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another model may have this blob too
            if store.holds(blob):
                return
            while self._extend(partial, blob):
                pass
            if f"sha256:{digest(partial)}" != blob.digest:
                partial.unlink()
                raise unavailable(f"The download of {blob.digest[:19]} does not match its digest. Try again.")
            if blob.role in _GGUFS:
                vetted(partial, None)  # the header that was sent before had no digest
            publish(partial, store.blob(blob.digest))

    def _extend(self, partial: Path, blob: Blob) -> bool:
        """Adds to the file what one request brings. True if that was something, and more is to come."""
        url = f"{self.url}/blobs/{blob.digest}"
        with reaching(url), partial.open("ab") as file:
            if (had := file.tell()) >= blob.size:
                return False
            with self.client.stream("GET", url, headers={"Range": f"bytes={had}-"}) as answer:
                done = had if answer.raise_for_status().status_code == 206 else file.truncate(0)
                try:
                    for chunk in answer.iter_raw():
                        check_space("The download", partial.parent, len(chunk))  # others may be filling it
                        done += file.write(chunk[: blob.size - done])
                        if blob.role in _GGUFS:
                            self.report(Progress(blob.digest[7:19], done, blob.size))
                        if done == blob.size:
                            break
                except httpx2.TransportError:
                    if done <= had:
                        raise
        return had < done < blob.size
