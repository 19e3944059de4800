"""Remembers verdicts, within a bound in bytes, and runs one check at a time for each key."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from cachetools import LRUCache

from gateway.checks.sandbox.sandbox import SandboxExceeded
from gateway.core.errors import GatewayError

T = TypeVar("T")
_ENTRY_BYTES = 512  # what an entry costs apart from its key and result


class Unanswered(GatewayError):
    """A check failed because the backend did not answer it. That is no verdict, and is not cached."""


@dataclass(frozen=True, slots=True)
class _Verdict:
    size: int
    result: Any = None
    refusal: GatewayError | None = None


@dataclass(slots=True)
class _Check:
    task: asyncio.Task[_Verdict]
    waiters: int = 0


class VerdictCache:
    def __init__(self, max_bytes: int, on_lookup: Callable[[bool], None]) -> None:
        self._verdicts: LRUCache[Hashable, _Verdict] = LRUCache(max_bytes, lambda verdict: verdict.size)
        self._checks: dict[Hashable, _Check] = {}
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
                self._checks[key] = _Check(asyncio.create_task(self._check(key, size, compute)))
            verdict = await self._wait_for(key)
        if verdict.refusal:
            raise verdict.refusal.with_details()  # a copy, or each raise would lengthen one traceback
        return cast(T, verdict.result)

    async def _wait_for(self, key: Hashable) -> _Verdict:
        """A check ends when nobody waits for it, or a client could pile up work by hanging up."""
        check = self._checks[key]
        check.waiters += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.waiters -= 1
            if not check.waiters:
                del self._checks[key]
                check.task.cancel()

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
        if verdict.size <= self._verdicts.maxsize:
            self._verdicts[key] = verdict
        return verdict


def _is_verdict(error: GatewayError) -> bool:
    """Only what a check concluded from its input holds for the next request too."""
    cause = error.__cause__
    if isinstance(cause, SandboxExceeded) and cause.transient:
        return False
    return error.status in (400, 422) and not isinstance(error, Unanswered)
