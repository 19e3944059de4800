"""The latest refusals and crashes, for the console. An event that repeats is kept once, with its count."""

import time
from collections.abc import Iterable
from typing import Literal

from gateway.core.types import Json

Topic = Literal["refusal", "crash", "load_failure", "config", "state"]
OF_BACKENDS = ("crash", "load_failure")
NEWS_SECONDS = 60  # for which a node tells its fronts of a crash


class Journal:
    def __init__(self, size: int = 50) -> None:
        self.config_error: str | None = None  # while the config on disk is ignored as faulty
        self.state_error: str | None = None  # while usage cannot be written
        # Apart, so that a flood of refusals pushes out no crash, and a flood of wrong keys no refusal.
        self._sizes = {"keyless": size // 5, "refusals": size, "others": size}
        self._rings: dict[str, dict[tuple[object, ...], Json]] = {name: {} for name in self._sizes}

    def note(
        self,
        topic: Topic,
        model: str,
        reason: str,
        message: str,
        key: str | None = None,
        identity: str = "",
        pid: int | None = None,
    ) -> None:
        """`key` is the name of the key that it is about, and `identity` decides who may see it."""
        entry = {"time": time.time(), "topic": topic, "model": model, "reason": reason, "key": key}
        self._keep(entry | {"message": message[:400], "identity": identity, "pid": pid, "node": None})

    def adopt(self, node: str, crashes: Iterable[Json]) -> None:
        """Takes what a node's `latest_crashes` gave. The same may come again, and is not counted twice."""
        for entry in crashes:
            self._keep(entry | {"node": node})

    def recent(self) -> list[Json]:
        entries = (entry for ring in self._rings.values() for entry in ring.values())
        return sorted(entries, key=lambda entry: -entry["time"])

    def latest_crashes(self) -> list[Json]:
        since, entries = time.time() - NEWS_SECONDS, self._rings["others"].values()
        return [each for each in entries if each["topic"] in OF_BACKENDS and each["time"] > since]

    def _keep(self, entry: Json) -> None:
        kind = "others" if entry["topic"] != "refusal" else "refusals" if entry["key"] else "keyless"
        ring = self._rings[kind]
        same = tuple(entry[name] for name in ("topic", "model", "reason", "message", "identity", "node"))
        ring[same] = {"times": ring.pop(same, {}).get("times", 0) + 1} | entry
        if len(ring) > self._sizes[kind]:
            del ring[next(iter(ring))]
