"""A span for each request, by OpenTelemetry's GenAI conventions, with one below it for each stage.

No error's message goes into a span: traces are read by more people than the log.
"""

import time
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.telemetry.observer import Incident, Record, Sink
from gateway.telemetry.summary import stages, status_of

SHORTEST_STAGE = 0.0005  # seconds; a request that did not wait gets no span for that
# By a route's `api`. The conventions have no name for the others.
_OPERATIONS = {
    **dict.fromkeys(("chat", "messages", "responses", "ollama_chat"), "chat"),
    **dict.fromkeys(("completions", "native", "infill", "ollama_generate"), "text_completion"),
    **dict.fromkeys(("embeddings", "ollama_embed"), "embeddings"),
    "rerank": "rerank",
}


class SpanSink(Sink):
    def __init__(self) -> None:
        own = {"service.name": "llama-gateway", "service.version": version("llama-gateway")}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("llama-gateway")
        self._propagator = TraceContextTextMapPropagator()
        self._spans: dict[Record, Span] = {}

    def on_start(self, record: Record, headers: Mapping[str, str]) -> None:
        caller = self._propagator.extract(headers)
        span = self._spans[record] = self._tracer.start_span(record.route, caller, SpanKind.SERVER)
        record.trace_headers = {}
        self._propagator.inject(record.trace_headers, set_span_in_context(span))

    def on_incident(self, record: Record, incident: Incident) -> None:
        if span := self._spans.get(record):
            span.add_event(incident.kind, {"reason": incident.reason})

    def on_end(self, record: Record) -> None:
        span, now = self._spans.pop(record, None), time.time_ns()
        if span is None or not span.is_recording():
            return
        if operation := _OPERATIONS.get(record.api):
            span.update_name(f"{operation} {record.first_model}".strip())
        span.set_attributes(_attributes(record))
        if record.error and record.error.status >= 500:  # to a server, a refusal is no fault
            span.set_status(StatusCode.ERROR)
        parent, start = set_span_in_context(span), now - int(record.seconds * 1e9)
        for name, seconds in stages(record, record.seconds)._asdict().items():
            end = start + int(seconds * 1e9)
            if seconds >= SHORTEST_STAGE and record.model:
                self._tracer.start_span(name, parent, start_time=start).end(end)
            start = end
        span.end(now)

    def close(self) -> None:
        self._provider.shutdown()


def _attributes(record: Record) -> dict[str, str | int]:
    operation, usage = _OPERATIONS.get(record.api), record.usage
    found: dict[str, str | int | None] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": operation and "llama.cpp",
        "gen_ai.request.model": record.first_model,
        "gen_ai.response.model": record.model if record.attempts else None,
        "gen_ai.usage.input_tokens": usage.prompt if usage else None,
        "gen_ai.usage.cache_read.input_tokens": record.cache.tokens if usage else None,
        "gen_ai.usage.output_tokens": usage.generated if usage else None,
        "error.type": record.error.code.value if record.error else None,
        "http.route": record.route,
        "http.response.status_code": status_of(record),
        "client.address": record.client,
        "llama_gateway.request.id": record.id,
        "llama_gateway.key": record.key,
        "llama_gateway.replica": record.replica,
        "llama_gateway.attempts": record.attempts,
    }
    return {name: value for name, value in found.items() if value is not None and value != ""}
