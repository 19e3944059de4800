"""Reads llama.cpp's releases through GitHub's API, or from a mirror of it. For the worker process only."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import httpx2

from gateway.core.model import OnProgress
from gateway.library.engines.archive import reaching, web
from gateway.library.failure import unavailable

MIRROR = "LLAMA_GATEWAY_RELEASES_URL"
_NIGHTLY = "nightly-tag.txt"


@dataclass(frozen=True, slots=True)
class Release:
    tags: tuple[str, ...]  # its own, then that of the nightly which carries its binaries
    urls: dict[str, str]  # of its assets, by name
    digests: dict[str, str]  # their SHA-256, or nothing where none is published


def site() -> str:
    return (os.environ.get(MIRROR) or "https://api.github.com/repos/ggml-org/llama.cpp").rstrip("/")


def look_up(client: httpx2.Client, tag: str) -> Release | None:
    """None if the site says that there is no such release."""
    url = f"{site()}/releases/{'latest' if tag == 'latest' else 'tags/' + quote(tag, safe='')}"
    with reaching(url):
        answer = client.get(url, headers={"Accept": "application/vnd.github+json"})
        if answer.status_code == 404:
            return None
        listed = answer.raise_for_status().json()
        assets = {each["name"]: each for each in listed["assets"]}
        urls = {name: each["browser_download_url"] for name, each in assets.items()}
        digests = {name: (each.get("digest") or "").partition("sha256:")[2] for name, each in assets.items()}
        return Release((str(listed["tag_name"]),), urls, digests)


def with_binaries(client: httpx2.Client, tag: str) -> Release:
    release = look_up(client, tag)
    if release is None:
        raise unavailable(f"llama.cpp has no release {tag}.")
    if _NIGHTLY not in release.urls:
        return release
    with reaching(url := release.urls[_NIGHTLY]):
        tag = client.get(url).raise_for_status().text.strip()[:40]
    if (nightly := look_up(client, tag)) is None:
        raise unavailable(f"llama.cpp has no release {tag}.")
    return replace(nightly, tags=release.tags + nightly.tags)


def own_tag(scratch: Path, report: OnProgress, *, tag: str) -> str:
    """The worker's job that says which release a tag or `latest` is, or nothing if there is none."""
    release = look_up(web(), tag)
    return release.tags[0] if release else ""
