"""Remembers verdicts, within a bound in bytes, and runs one check at a time for each key."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from cachetools import LRUCache

from gateway.core.errors import GatewayError
from gateway.preflight.sandbox import SandboxExceeded

T = TypeVar("T")
_ENTRY_BYTES = 512  # what an entry costs apart from its key and result


class Unanswered(GatewayError):
    """A check could not ask the backend what it needed to know. That says nothing about its input."""


@dataclass(frozen=True, slots=True)
class _Verdict:
    size: int
    result: Any = None
    refusal: GatewayError | None = None


class VerdictCache:
    def __init__(self, max_bytes: int, on_lookup: Callable[[bool], None]) -> None:
        self._verdicts: LRUCache[Hashable, _Verdict] = LRUCache(max_bytes, lambda verdict: verdict.size)
        self._checks: dict[Hashable, asyncio.Task[_Verdict]] = {}
        self._on_lookup = on_lookup

    @property
    def bytes(self) -> int:
        return int(self._verdicts.currsize)

    async def get(self, key: Hashable, size: int, compute: Callable[[], Awaitable[T]]) -> T:
        """The result of `compute`, or its refusal. `size` is the bytes that key and result hold.

        A text result that is larger than `size` is charged in full.
        """
        verdict = self._verdicts.get(key)
        self._on_lookup(verdict is not None or key in self._checks)
        if verdict is None:
            if key not in self._checks:
                self._checks[key] = asyncio.create_task(self._check(key, size, compute))
                # Everyone who waited may have left by the time that it fails.
                self._checks[key].add_done_callback(lambda task: task.cancelled() or task.exception())
            verdict = await asyncio.shield(self._checks[key])
        if verdict.refusal:
            raise verdict.refusal.with_details()  # a copy, or each raise would lengthen one traceback
        return cast(T, verdict.result)

    async def _check(self, key: Hashable, size: int, compute: Callable[[], Awaitable[T]]) -> _Verdict:
        try:
            result = await compute()
            if isinstance(result, str) and len(result) > size:
                size += len(result)
            verdict = _Verdict(size + _ENTRY_BYTES, result)
        except GatewayError as error:
            if not _is_verdict(error):
                raise
            verdict = _Verdict(size + len(error.message) + _ENTRY_BYTES, refusal=error.with_details())
        finally:
            del self._checks[key]
        if verdict.size <= self._verdicts.maxsize:
            self._verdicts[key] = verdict
        return verdict


def _is_verdict(error: GatewayError) -> bool:
    """Only what a check concluded from its input holds for the next request too."""
    cause = error.__cause__
    if isinstance(cause, SandboxExceeded) and cause.transient:
        return False
    return error.status in (400, 422) and not isinstance(error, Unanswered)
