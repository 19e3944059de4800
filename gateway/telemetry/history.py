"""The last hour of traffic, for the console's charts. Latencies are real ones, where metrics have buckets."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple

from gateway.core.types import Json
from gateway.telemetry.observer import OK, Observer, Record, Sink

STEP = 5  # seconds
SPAN = 3600
MOST_TIMINGS = 10_000
_NO_TRAFFIC = ("gateway", "grammar")  # our own routes, and checks, whose refusal is their answer
_NO_CACHE = ("embeddings", "ollama_embed", "rerank")  # their inputs have no cache to miss
_COUNTS = ("served", "failed", "prompt_tokens", "cached_tokens", "generated_tokens")


class Step(NamedTuple):
    began: float
    ended: float
    counts: Counter[str]
    latencies: Json


def percentiles(name: str, values: Iterable[float | None]) -> Json:
    """The median, and the 95th percentile by nearest rank. None for both if nothing was measured."""
    ranked = sorted(value for value in values if value is not None)
    if not (n := len(ranked)):
        return {f"{name}_p50": None, f"{name}_p95": None}
    median = (ranked[(n - 1) // 2] + ranked[n // 2]) / 2
    return {f"{name}_p50": round(median, 4), f"{name}_p95": round(ranked[n - 1 - n // 20], 4)}


class TrafficHistory(Sink):
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._steps: deque[Step] = deque(maxlen=SPAN // STEP)
        # When a request ended, its time to the first token, and its duration if it was served.
        self._timings: deque[tuple[float, float | None, float | None]] = deque(maxlen=MOST_TIMINGS)
        self._began, self._counts = clock(), Counter[str]()  # of the step that is still open

    def on_tokens(self, record: Record, prompt: int, cached: int, generated: int) -> None:
        self._counts["generated_tokens"] += generated
        if record.api not in _NO_CACHE:
            self._counts["prompt_tokens"] += prompt
            self._counts["cached_tokens"] += cached

    def on_end(self, record: Record) -> None:
        if record.api in _NO_TRAFFIC:
            return
        if served := record.outcome == OK:
            self._counts["served"] += 1
        elif record.error:
            self._counts["failed"] += 1
        if record.attempts:
            self._timings.append((self._clock(), record.first_token, record.seconds if served else None))

    async def sample_forever(self, observer: Observer) -> None:
        while True:
            for _ in range(STEP):  # stalls are timed to the second
                await asyncio.sleep(1)
                observer.catch_up()
            self.close_step()

    def close_step(self) -> None:
        step = Step(self._began, self._clock(), self._counts, self._latencies(self._began))
        self._steps.append(step)
        self._began, self._counts = step.ended, Counter()

    def report(self, seconds: float, running: Iterable[Record] = ()) -> Json:
        """The steps that ended in the last `seconds`, and figures over them and the open one."""
        now, unix = self._clock(), time.time()
        steps = [step for step in self._steps if step.ended > now - seconds]
        began = steps[0].began if steps else self._began
        totals = {name: self._counts[name] + sum(step.counts[name] for step in steps) for name in _COUNTS}
        # The open step alone may be a moment long.
        latest = steps[-1] if steps else Step(began, began, Counter(), {})
        generated = latest.counts["generated_tokens"] + self._counts["generated_tokens"]
        return {
            "time": round(unix, 3),
            "seconds": round(now - began, 3),
            **totals,
            **self._latencies(began, [record.first_token for record in running]),
            "tokens_per_second": round(generated / (now - latest.began), 2) if generated else 0,
            "steps": [
                {"time": round(unix - now + step.ended, 3), "seconds": round(step.ended - step.began, 3)}
                | {name: step.counts[name] for name in _COUNTS}
                | step.latencies
                for step in steps
            ],
        }

    def _latencies(self, since: float, more_first_tokens: Iterable[float | None] = ()) -> Json:
        timings = list(takewhile(lambda timing: timing[0] >= since, reversed(self._timings)))
        first_tokens = [*(first_token for _, first_token, _ in timings), *more_first_tokens]
        durations = (duration for _, _, duration in timings)
        return percentiles("first_token", first_tokens) | percentiles("duration", durations)
