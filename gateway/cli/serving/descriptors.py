"""The process's file descriptors, and how many of them clients may have."""

import os
import resource
import sys

MAX_DESCRIPTORS = 65_536
RESERVE = 64  # and a sixteenth of all: for backends' pipes and probes, checks, downloads and the config


def fill_standard_streams() -> None:
    """Where one was closed at the start, a socket would take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123


def raise_limit() -> int:
    """The usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return max(soft, wanted)


def divide(limit: int) -> tuple[int, int]:
    """The most requests in flight, and the most connections.

    A request takes a connection and one more descriptor, for its backend. The connections that are left
    over serve probes, and tell the excess to come back later.
    """
    rest = max(limit - RESERVE - limit // 16, limit // 4)
    requests = rest * 4 // 9
    return requests, rest - requests
