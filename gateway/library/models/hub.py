"""One revision of a Hugging Face repository, through huggingface_hub. For the worker process only."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download
from tqdm import tqdm

from gateway.core.errors import GatewayError
from gateway.core.model import OnProgress, Progress
from gateway.library.failure import unavailable

_LOOKUP_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Revision:
    repository: str
    commit: str  # pinned, so that a push in mid-download cannot mix the shards of two models
    sizes: dict[str, int]
    cached: dict[str, Path] = field(default_factory=dict)  # the files that Hugging Face's own cache has

    @classmethod
    def latest(cls, repository: str) -> Self:
        """Where the hub cannot be asked, the one in Hugging Face's cache."""
        folder = _cache_folder(repository)
        try:
            with explained(repository):
                commit = HfApi().model_info(repository, timeout=_LOOKUP_SECONDS).sha or ""
                tree = HfApi().list_repo_tree(repository, recursive=True)  # some mirrors list only branches
                files = [entry for entry in tree if isinstance(entry, RepoFile)]
        except GatewayError:
            with suppress(OSError, ValueError):
                commit = (folder / "refs" / "main").read_text().strip()
                snapshot = folder / "snapshots" / commit
                found = {str(it.relative_to(snapshot)): it for it in snapshot.rglob("*") if it.is_file()}
                if found and commit.isalnum():
                    return cls(repository, commit, {it: found[it].stat().st_size for it in found}, found)
            raise
        sizes = {entry.path: entry.size for entry in files}
        # Both become paths in the cache.
        if not commit.isalnum() or any({"", ".", ".."} & set(name.split("/")) for name in sizes):
            raise unavailable(f"The hub lists invalid names for {repository}. Check HF_ENDPOINT.")
        cached: dict[str, Path] = {}
        for entry in files:
            # A blob is named by its content, so it counts whichever commit brought it.
            blobs = [folder / "blobs" / entry.lfs.sha256] if entry.lfs and entry.lfs.sha256.isalnum() else []
            for path in (folder / "snapshots" / commit / entry.path, *blobs):
                with suppress(OSError):
                    cached |= {entry.path: path} if path.stat().st_size == entry.size else {}
        return cls(repository, commit, sizes, cached)

    def cost(self, name: str) -> int:
        """The bytes of disk that a download takes."""
        return 0 if name in self.cached else self.sizes[name]

    def download(self, name: str, folder: Path, report: OnProgress | None = None) -> Path:
        if name in self.cached:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(self.cached[name].resolve())
            return folder / name
        label, size = f"{self.repository}/{name}", self.sizes[name]
        tell = report or (lambda step: None)

        class ProgressBar(tqdm):  # type: ignore[type-arg]
            """huggingface_hub tells of its progress only through a tqdm class."""

            def __init__(self, *, initial: int = 0, **options: Any) -> None:
                super().__init__(initial=initial, file=io.StringIO(), disable=False)

            def display(self, msg: str | None = None, pos: int | None = None) -> None:
                if 0 < self.n < size:
                    tell(Progress(label, int(self.n), size))

        tell(Progress(label, 0, size))
        with explained(self.repository):
            hf_hub_download(
                self.repository, name, revision=self.commit, local_dir=folder, tqdm_class=ProgressBar
            )
        tell(Progress(label, size, size))
        return folder / name


def _cache_folder(repository: str) -> Path:
    """It is named in the letter case that was first typed."""
    usual = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    return next((it for it in usual.parent.glob("models--*") if it.name.lower() == usual.name.lower()), usual)


@contextmanager
def explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise unavailable(f"{repository} is gated. Accept its terms on the hub, and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise unavailable(
            f"The hub has no repository {repository}. Check the name; for a private one, set HF_TOKEN."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise unavailable(f"{repository} is not in the cache. Unset HF_HUB_OFFLINE to fetch it.") from error
    except Exception as error:  # the HTTP and Xet clients share no base class
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise unavailable(
            f"Cannot download {repository} from {constants.ENDPOINT.rpartition('@')[2]}: {cause}. "
            "Check the name, the network and HF_TOKEN, or name a GGUF file on this machine."
        ) from error
