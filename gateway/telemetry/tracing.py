"""Whether OpenTelemetry's own variables ask for traces. Unless they do, nothing of it is imported."""

from collections.abc import Mapping

import structlog

from gateway.telemetry.observer import Sink

log = structlog.get_logger()
PROTOCOL = "http/protobuf"


def trace_sinks(environ: Mapping[str, str]) -> list[Sink]:
    def setting(name: str) -> str:
        specific = environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
        return (specific or environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip().lower()

    exporter = environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or (setting("ENDPOINT") and "otlp")
    if exporter in ("", "none") or environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    if exporter != "otlp" or setting("PROTOCOL") not in ("", PROTOCOL):
        log.warning("traces are off", reason=f"the only exporter is otlp, and its only protocol {PROTOCOL}")
        return []
    try:
        from gateway.telemetry.spans import SpanSink
    except ImportError:
        log.warning("traces are off", reason="they need the extra `traces`: install llama-gateway[traces]")
        return []
    return [SpanSink()]
