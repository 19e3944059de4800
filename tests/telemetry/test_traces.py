"""Spans as a collector gets them: OTLP over HTTP, read with the protocol's own definitions."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gateway.telemetry.tracing import trace_sinks
from tests.support.answers import chat
from tests.support.cluster import SECRET, front_config
from tests.support.models.puppet import puppet_model
from tests.support.served import Served

PATH = "/v1/chat/completions"
CALLER = "b7ad6b7169203331"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9"}  # never sent to


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path == "/v1/traces":
                server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def values(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


def test_a_trace_leads_from_the_caller_through_front_and_node(fetched, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    with (
        Served({"models": {"chat": puppet_model()}, "cluster_secret": SECRET}, env, SECRET) as node,
        Served(front_config([node.url]), env | {"OTEL_SERVICE_NAME": "front"}) as front,
    ):

        def send(trace, body, sampled="01"):
            return front.post(PATH, body, headers={"traceparent": f"00-{trace * 32}-{CALLER}-{sampled}"})

        usage = send("a", chat("A private question")).json()["usage"]
        assert send("b", chat(grammar='root ::= "private" typo')).status_code == 400
        assert send("c", chat(), sampled="00").status_code == send("no trace", chat()).status_code == 200
    spans = [
        (span.trace_id.hex(), values(resource.resource)["service.name"], span)
        for body in collector.bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    served = {(service, span.name): span for trace, service, span in spans if trace == "a" * 32}
    outer, inner = served["front", "chat chat"], served["llama-gateway", "chat chat"]
    assert (outer.parent_span_id.hex(), inner.parent_span_id) == (CALLER, outer.span_id)
    assert served["llama-gateway", "load"].parent_span_id == inner.span_id
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "chat",
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
    }
    assert expected.items() <= values(outer).items() and expected.items() <= values(inner).items()
    refused = [values(span) for trace, _, span in spans if trace == "b" * 32 and span.name == "chat chat"]
    assert [each["error.type"] for each in refused] == ["invalid_grammar"] * 2
    traces = {trace for trace, _, _ in spans}
    assert len(traces) == 3 and "c" * 32 not in traces
    assert not any(word in b"".join(collector.bodies) for word in (b"private", b"puppet"))


@pytest.mark.parametrize(
    "environ",
    [
        {"OTEL_SERVICE_NAME": "x"},
        ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"},
        ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"},
        ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
    ],
)
def test_traces_are_off_unless_asked_for_and_possible(environ):
    assert trace_sinks(environ) == []


def test_without_the_extra_the_gateway_does_without(monkeypatch):
    monkeypatch.setitem(sys.modules, "gateway.telemetry.spans", None)
    assert trace_sinks(ENDPOINT) == []


def test_what_is_off_is_not_imported():
    code = "import sys, gateway.app as app; app.Gateway(app.Settings()); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "gateway.accounts.ledger" in modules and not {"opentelemetry", "redis"} & set(modules.split())
