"""The routes that report on the gateway: its health, metrics, status, recent traffic and models."""

import asyncio
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from aiohttp import web
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from gateway.api.door.call import Call, Gate, Route
from gateway.api.door.edge import Edge
from gateway.api.door.visibility import FOR_ADMINS, visible_events, visible_metrics, visible_status
from gateway.api.routes import listing
from gateway.core.errors import Code, GatewayError
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.dialects.ollama.listings import capabilities
from gateway.fleet.base import Fleet, not_found
from gateway.placement.advice import speed_advice
from gateway.placement.devices import host_cores
from gateway.telemetry.history import SPAN, TrafficHistory
from gateway.telemetry.journal import Journal
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.observer import Observer


def sees_traffic(call: Call) -> bool:
    return call.caller.keyed or call.caller.admin or "metrics" in call.settings.open


def _total(metric: Collector) -> float:
    samples = (each for family in metric.collect() for each in family.samples)
    return sum(each.value for each in samples if not each.name.endswith("_created"))


@dataclass(frozen=True)
class StatusRoutes:
    fleet: Fleet
    edge: Edge
    metrics: Metrics
    journal: Journal
    observer: Observer
    history: TrafficHistory
    started: float = field(default_factory=time.time)
    cores: int = field(default_factory=host_cores)

    def routes(self) -> list[Route]:
        public, keyed = partial(Route, "GET", gate=Gate.OPEN), partial(Route, "GET", gate=Gate.LOOK)
        return [
            public("/health", self._health, "The process lives"),
            public("/ready", self._ready, "Preloaded models are up, and no drain has begun"),
            public("/metrics", self._metrics, "Prometheus metrics"),
            keyed("/status", self._status, "Models, replicas, devices and queues"),
            keyed("/history", self._history, "Requests, tokens and latencies of the last hour"),
            keyed("/v1/models", self._models, "The models that this key may use"),
            keyed("/v1/models/{name:.+}", self._model, "One model"),
        ]

    async def _health(self, call: Call) -> web.Response:
        return call.json({"status": "ok"})

    async def _ready(self, call: Call) -> web.Response:
        state = "draining" if self.edge.draining else "ready" if self.fleet.status().ready else "loading"
        if state == "ready" and self.edge.access.awaits_keys:
            state = "keys_unavailable"
        return call.json({"status": state}, 200 if state == "ready" else 503)

    async def _metrics(self, call: Call) -> web.Response:
        caller = None
        if "metrics" not in call.settings.open:
            caller = self.edge.access.identify(call.request.headers)
            if not caller.keyed and not caller.admin:
                raise GatewayError(
                    Code.INVALID_API_KEY, "/metrics needs a key, unless `metrics` is under `open`"
                )
        encode, content_type = choose_encoder(call.request.headers.get("Accept", ""))
        self.observer.catch_up()
        snapshot = visible_metrics(caller, self.metrics.snapshot()) if caller else self.metrics.snapshot()
        # With hundreds of models, encoding would hold every stream up.
        body = await asyncio.to_thread(encode, snapshot)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _status(self, call: Call) -> web.Response:
        caller, wanted = call.caller, call.request.query.get("events") != "0"
        status = visible_status(caller, self.fleet.status())
        events = list(visible_events(caller, self.journal.recent() if wanted else ()))
        fields = {name: getattr(status, name) for name in status.__slots__ if name != "saved" or caller.front}
        fields["caller"] = {"name": caller.name, "admin": caller.admin, "sees_traffic": sees_traffic(call)}
        for name in ("config_error", "state_error"):
            fault = getattr(self.journal, name)
            fields[name] = fault if caller.admin or not fault else FOR_ADMINS
        fields["prompt_cache"] = self._disk_cache(call)
        if caller.admin and not wanted:  # as a front asks, with a `cluster_secret` or without
            fields["crashes"] = self.journal.latest_crashes()
        elif caller.admin:
            fields["has_config"] = call.settings.file is not None
            cores = self.cores if status.role == "node" else None
            fields["advice"] = {each.name: speed_advice(each, None, cores) for each in status.models}
        return call.json(fields | {"started": self.started, "draining": self.edge.draining, "events": events})

    async def _history(self, call: Call) -> web.Response:
        if not sees_traffic(call):
            raise GatewayError(Code.FORBIDDEN, "/history needs a key, unless `metrics` is under `open`")
        seconds = call.whole_number("seconds", SPAN)
        self.observer.catch_up()
        return call.json(self.history.report(seconds, (each.record for each in self.observer.generating)))

    def _disk_cache(self, call: Call) -> Json | None:
        if not (call.settings.prompt_cache and call.settings.prompt_cache.size and sees_traffic(call)):
            return None
        return {
            "size": call.settings.prompt_cache.size,
            "used": int(_total(self.metrics.cache_bytes)),
            "restored_tokens": int(_total(self.metrics.cache_restored)),
            "saved_seconds": round(_total(self.metrics.cache_spared), 3),
        }

    async def _models(self, call: Call) -> web.Response:
        await self.fleet.described()
        models = listing.offered(self.fleet, call)
        data = [self._describe(model, call) for model in models]
        return call.json({"object": "list", "data": data, "has_more": False})

    async def _model(self, call: Call) -> web.Response:
        await self.fleet.described()
        name = call.request.match_info["name"]
        if model := listing.named(self.fleet, call, name):
            return call.json(self._describe(model, call))
        raise not_found(name, (model.name for model in listing.offered(self.fleet, call)))

    def _describe(self, model: ModelStatus, call: Call) -> Json:
        card = model.card
        meta = card and {
            "n_vocab": card.n_vocab,
            "n_ctx_train": card.trained_context,
            "n_embd": card.embedding_length,
            "n_params": card.parameters,
            "size": card.file_bytes,
        }
        described = {
            "id": model.name,
            "object": "model",
            "created": int(self.started),
            "owned_by": "llama-gateway",
            "aliases": model.aliases,
            "kind": model.kind,
            "loaded": model.loaded,
            "context_length": model.context,
            "capabilities": capabilities(model),
            "meta": {"n_ctx": model.context} | (meta or {}),
        }
        if "anthropic-version" not in call.request.headers:
            return described
        # Anthropic's SDK asks the same route for other fields, and has another shape of `capabilities`.
        created = datetime.fromtimestamp(int(self.started), UTC)
        about = {"type": "model", "display_name": model.name, "created_at": created, "lifecycle": "active"}
        return described | about | {"max_input_tokens": model.context, "capabilities": None}
