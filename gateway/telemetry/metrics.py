"""Every metric family, declared from the start in both roles. Its help is its entry in the manual.

Label values come from the config or from a fixed list, never from a request.
"""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from gateway.core.status import FleetStatus, State
from gateway.telemetry.tallies import FastCounter, FastHistogram

PREFIX = "llama_gateway"
SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
SHARES = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
REPAIR_KINDS: tuple[str, ...] = ("misplaced_call", "quoted_call", "stray_tag", "argument_type")
REPAIR_KINDS += ("unparsed_output", "empty_turn", "loop")
RESTART_REASONS = ("crash", "stall", "outside", "lost")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace=PREFIX, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace=PREFIX, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace=PREFIX, registry=registry)

        def tally(name: str, text: str, *labels: str) -> collections.defaultdict[tuple[str, ...], int]:
            registry.register(family := FastCounter(f"{PREFIX}_{name}", text, labels))
            return family.counts

        def histogram(name: str, text: str, buckets: tuple[float, ...] = SECONDS) -> FastHistogram:
            registry.register(family := FastHistogram(f"{PREFIX}_{name}", text, buckets))
            return family

        self.requests = tally(
            "requests", "Finished: `ok`, `client_closed` or an error code.", "model", "api", "code"
        )
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival, waits included.")
        self.queue_wait = histogram("queue_wait_seconds", "Waiting for a slot, a load included.")
        self.context_used = histogram("context_used_ratio", "Share of the slot's context used.", SHARES)
        self.prompt_tokens = tally("prompt_tokens", "Prompt tokens, cached ones included.", "model", "key")
        self.cached_tokens = tally("cached_tokens", "Prompt tokens read from the cache.", "model", "key")
        self.generated_tokens = tally("generated_tokens", "Generated tokens.", "model", "key")
        self.loads = counter("backend_loads", "Backend starts: `ok` or `error`.", "model", "outcome")
        self.restarts = counter(
            "backend_restarts",
            "Backends that failed once ready: `crash`, `stall`, `outside` or `lost`.",
            "model",
            "reason",
        )
        self.evictions = counter("evictions", "Models unloaded to make room.", "model")
        self.retries = counter("retries", "Sent again, after a bad `backend` or `output`.", "model", "reason")
        self.resumes = counter("resumes", "Streams continued by `prefill` or `replay`.", "model", "method")
        self.pauses = counter(
            "pauses", "Answers paused for a full `cache` or a `priority`.", "model", "reason"
        )
        self.repairs = counter("repairs", "Answers that a node mended, by what was wrong.", "model", "kind")
        self.fallbacks = counter("fallbacks", "Requests that another model answered.", "model", "code")
        self.quarantines = counter("quarantines", "Requests put in quarantine.", "model")
        self.cache_misses = tally(
            "prompt_cache_misses",
            "Read anew: `new`, `evicted`, `system`, `tools`, `message`, `options`, `declined` or `unusable`.",
            "model",
            "reason",
        )
        self.cache_operations = counter(
            "prompt_cache_operations",
            "Each `save`, `restore`, `save_memory` and `restore_memory`: `ok` or `error`.",
            "model",
            "operation",
            "outcome",
        )
        self.cache_restored = counter("prompt_cache_restored_tokens", "Prompt tokens from disk.", "model")
        self.cache_spared = counter("prompt_cache_saved_seconds", "Time that restores saved.", "model")
        self.cache_bytes = gauge("prompt_cache_bytes", "Size of the states on disk.")
        self.cache_memory_bytes = gauge("prompt_cache_memory_bytes", "Size of the states in memory.")
        self.verdicts = counter("verdict_cache_lookups", "Lookups of verdicts: `hit` or `miss`.", "result")
        self.reloads = counter("config_reloads", "Reloads of the config: `ok` or `error`.", "outcome")
        self.log_drops = counter("log_lines_dropped", "Lines that the log's reader or disk did not take.")
        self.config_valid = gauge("config_valid", "0 while the config on disk is ignored as faulty.")
        self.verdict_bytes = gauge("verdict_cache_bytes", "Size of the verdict cache.")
        self.checks_waiting = gauge("checks_waiting", "Checks of constraints that wait for the sandbox.")
        self.quarantined = gauge("quarantined_requests", "Requests in quarantine now.")
        self.in_flight = gauge("requests_in_flight", "Requests being served or queued.")
        self.recent_requests = gauge("recent_requests", "Finished requests that /requests holds.")
        self.state_up = gauge("state_up", "0 while usage cannot be written, and each gateway counts alone.")
        self.usage_unsaved = gauge("usage_rows_unsaved", "Rows of usage that wait to be written.")
        self.body_bytes = gauge("body_bytes", "What the bodies in flight hold of `limits.bodies`.")
        self.stored_bytes = gauge("stored_response_bytes", "What stored responses hold of `responses.size`.")
        self.bodies_waiting = gauge("bodies_waiting", "Requests whose bodies wait for room.")
        self.tasks = gauge("tasks", "Tasks on the event loop; a number that only grows is a leak.")
        self.config_valid.set(1)
        self._lookups = {True: self.verdicts.labels("hit"), False: self.verdicts.labels("miss")}
        for outcome in ("ok", "error"):
            self.reloads.labels(outcome)

    def declare(self, model: str) -> None:
        """Starts a model's rare counters at zero: `increase()` misses a series that is born at one."""
        self.evictions.labels(model)
        self.quarantines.labels(model)
        self.cache_restored.labels(model)
        self.cache_spared.labels(model)
        for family, values in (
            (self.loads, ("ok", "error")),
            (self.restarts, RESTART_REASONS),
            (self.retries, ("backend", "output")),
            (self.resumes, ("prefill", "replay")),
            (self.pauses, ("cache", "priority")),
            (self.repairs, REPAIR_KINDS),
        ):
            for value in values:
                family.labels(model, value)

    def count_verdict(self, hit: bool) -> None:
        self._lookups[hit].inc()

    def snapshot(self) -> "Snapshot":
        return Snapshot(list(self.registry.collect()))

    def watch(self, status: Callable[[], FleetStatus]) -> None:
        self.registry.register(_FleetCollector(status))


class Snapshot(NamedTuple):
    """The values at one moment, which another thread may encode."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class _FleetCollector:
    """Gauges read from a snapshot at scrape time, which never touches a backend."""

    def __init__(self, status: Callable[[], FleetStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
        models = [model for model in status.models if not model.base]
        for name, text, read in (
            ("slots", "Slots of ready backends.", "slots"),
            ("slots_busy", "Slots in use.", "busy"),
            ("queue_depth", "Requests waiting for a slot or a load.", "queued"),
        ):
            yield _family(name, text, ["model"], (([model.name], getattr(model, read)) for model in models))
        states = {
            model.name: collections.Counter(replica.state for replica in model.replicas) for model in models
        }
        yield _family(
            "backends",
            "`starting`, `ready`, `draining`, `stopping`, `stopped`, `failed` or `backing_off`.",
            ["model", "state"],
            (([name, state], tally[state]) for name, tally in states.items() for state in State),
        )
        yield _family(
            "device_memory_bytes",
            "Memory of a device: `total`, `usable` by the gateway, and `reserved` for its backends.",
            ["device", "kind"],
            (
                ([device.name, kind], getattr(device, kind))
                for device in status.devices
                for kind in ("total", "usable", "reserved")
            ),
        )
        nodes = collections.Counter(node.state for node in status.nodes)
        yield _family("nodes", "Nodes known to a front.", ["state"], (([s], nodes[s]) for s in State))


def _family(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], float]]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"{PREFIX}_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family
