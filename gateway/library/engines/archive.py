"""Downloads and unpacks tar archives. For the worker process only."""

import hashlib
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import httpx2

from gateway.core.model import OnProgress, Progress
from gateway.library.disk import check_space
from gateway.library.failure import unavailable


def web() -> httpx2.Client:
    """It gives up soon, since a first start waits for it."""
    return httpx2.Client(follow_redirects=True, timeout=httpx2.Timeout(20, connect=4))


@contextmanager
def reaching(url: str) -> Iterator[None]:
    shown = urlsplit(url)._replace(netloc=urlsplit(url).netloc.rpartition("@")[2], query="").geturl()
    try:
        yield
    except httpx2.HTTPStatusError as error:
        raise unavailable(f"{shown} answers with status {error.response.status_code}.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise unavailable(f"Cannot reach {shown} ({error or type(error).__name__}).") from error
    except (ValueError, LookupError, TypeError) as error:
        raise unavailable(f"{shown} gives an answer that cannot be read.") from error


def download(client: httpx2.Client, url: str, file: Path, sha256: str | None, report: OnProgress) -> Path:
    plain = {"Accept-Encoding": "identity"}
    with reaching(url), client.stream("GET", url, headers=plain) as answer, file.open("wb") as output:
        answer.raise_for_status()
        total = int(answer.headers.get("content-length", 0))
        check_space(file.name, file.parent, total)
        for chunk in answer.iter_raw():
            output.write(chunk)
            if total:
                report(Progress(file.name, output.tell(), total))
    if sha256 is not None and digest(file) != sha256.lower():
        raise unavailable(f"{file.name} does not match its published SHA-256, so it was not used.")
    return file


def obtain(location: str, scratch: Path, report: OnProgress) -> Path:
    """The file at a path or a URL, which may end in `#sha256=DIGEST`."""
    if not location.lower().startswith(("http://", "https://")):
        if not Path(location).is_file():
            raise unavailable(f"{location} is not a file, a URL or a tag such as v1.0.0.")
        return Path(location)
    url = urlsplit(location)
    name = PurePosixPath(unquote(url.path)).name.strip(".") or "archive"
    return download(web(), location, scratch / name, parse_qs(url.fragment).get("sha256", [None])[0], report)


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def unpack(archive: Path, folder: Path, report: OnProgress) -> Path:
    """Returns the one folder that holds all the files, or else `folder`."""
    folder.mkdir(parents=True)
    label, total = f"unpacking {archive.name}", archive.stat().st_size
    try:
        with archive.open("rb") as file, tarfile.open(fileobj=file) as tar:
            for member in tar:
                check_space(archive.name, folder, member.size)
                # A submodule's .git points to a folder that is not there, and ninja then loops for ever.
                if ".git" not in PurePosixPath(member.name).parts:
                    tar.extract(member, folder, filter="data")
                report(Progress(label, min(file.tell(), total - 1), total))
    except tarfile.FilterError as error:
        raise unavailable(f"{archive.name} is not safe to unpack: {error}.") from error
    except (tarfile.TarError, EOFError, zlib.error, KeyError) as error:
        raise unavailable(f"{archive.name} is damaged, or is not a tar archive.") from error
    report(Progress(label, total, total))
    top = list(folder.iterdir())
    return top[0] if len(top) == 1 and top[0].is_dir() and not top[0].is_symlink() else folder
