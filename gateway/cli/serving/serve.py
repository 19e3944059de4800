"""`llama-gateway serve`: listen, load, say how to try it, and drain on a signal."""

import asyncio
import shlex
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout

import orjson
import structlog
from aiohttp import web
from prometheus_client import disable_created_metrics

from gateway.app import Gateway
from gateway.cli.serving import descriptors, memory
from gateway.cli.serving.certificate import Certificate
from gateway.cli.serving.listener import Listener
from gateway.cli.tables import printable
from gateway.config.load import ConfigError, Sources
from gateway.config.settings import Settings
from gateway.config.tls import host_in
from gateway.core.model import Kind, OnProgress
from gateway.core.status import ModelStatus
from gateway.core.types import Json
from gateway.library.bars import progress_bars
from gateway.placement.advice import slow_engine
from gateway.telemetry.logs import configure_logs
from gateway.telemetry.output import NonBlockingOutput

log = structlog.get_logger()
# Longer than any usual load balancer's idle timeout, so that it is never the gateway that closes first.
KEEPALIVE_SECONDS = 630


async def serve(settings: Settings, sources: Sources) -> int:
    memory.tune_allocator()
    disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double the series
    with (
        NonBlockingOutput(sys.stdout) as out,
        NonBlockingOutput(sys.stderr) as errors,
        redirect_stdout(out.as_text()),
        redirect_stderr(errors.as_text()),
    ):
        configure_logs(settings.log_level)
        gateway = Gateway(settings, sources)
        errors.on_drop = gateway.metrics.log_drops.inc
        await _run(gateway)
    return 0


async def _run(gateway: Gateway) -> None:
    certificate = Certificate(gateway.settings.tls, gateway.journal)
    runner = web.AppRunner(
        gateway.application(),
        handler_cancellation=True,  # a client that hangs up frees its slot
        access_log=None,
        shutdown_timeout=1,  # the drain has done the waiting
        keepalive_timeout=KEEPALIVE_SECONDS,
    )
    await runner.setup()
    assert runner.server is not None
    gateway.edge.capacity, connections = descriptors.divide(descriptors.raise_limit())
    listener = Listener(runner.server, connections, gateway.edge.serving, lambda: certificate.context)
    stopping, renewing = _handle_signals(gateway), asyncio.create_task(certificate.follow())
    with progress_bars() as on_progress:
        async with gateway.running(on_progress):
            try:
                port = await _listen(listener, gateway.settings)
                log.info("listening", url=own_url(gateway.settings, port), role=gateway.fleet.status().role)
                tidying = asyncio.create_task(memory.give_back_when_quiet(gateway.edge.activity))
                greeting = asyncio.create_task(_greet(gateway, own_url(gateway.settings, port, named=True)))
                await stopping.wait()
                greeting.cancel()
                tidying.cancel()
                log.info("draining")
                await gateway.edge.drain()
            finally:
                renewing.cancel()
                listener.close()
                await runner.cleanup()
    log.info("stopped")


def private_settings(settings: Settings, **own: object) -> Settings:
    """For `private_gateway`: the config's engine, memory and timeouts, and nothing that it stores."""
    kept = {key: getattr(settings, key) for key in ("llama_server", "llama_build", "memory", "timeouts")}
    return Settings.model_validate(kept | own | {"state": "off"}, context={"folder": settings.folder})


@asynccontextmanager
async def private_gateway(
    settings: Settings, on_progress: OnProgress | None = None
) -> AsyncIterator[tuple[Gateway, str]]:
    """A gateway in this process for one command's own use, and its URL on a free loopback port."""
    gateway = Gateway(settings)
    runner = web.AppRunner(gateway.application(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with gateway.running(on_progress):
            yield gateway, f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def own_url(settings: Settings, port: int = 0, named: bool = False) -> str:
    """Where this machine reaches the gateway. If `named`, the host is one that its certificate is for."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    if (cert := settings.tls.cert) and named:
        host = host_in(cert, host)
    return f"{'https' if cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port or settings.port}"


async def _listen(listener: Listener, settings: Settings) -> int:
    try:
        return await listener.start(settings.host, settings.port)
    except OSError as error:
        problem = f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        raise ConfigError(f"{problem}; choose another --host or --port") from None


def _handle_signals(gateway: Gateway) -> asyncio.Event:
    """The first SIGTERM or SIGINT begins the drain, and a second cuts it short."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: gateway.edge.abort() if stopping.is_set() else stopping.set())
    loop.add_signal_handler(signal.SIGHUP, gateway.reload)
    return stopping


async def _greet(gateway: Gateway, url: str) -> None:
    while not (status := gateway.fleet.status()).ready:
        await asyncio.sleep(0.1)
    if status.models:
        model = min(status.models, key=lambda each: (not each.loaded, each.kind is not Kind.CHAT))
        keyed = any(each.keyed and not each.front for each in gateway.edge.access.callers)
        print(f"\nReady at {url}. Open {url}/ui, or try:\n\n  {_curl_line(url, model, keyed)}\n", flush=True)
    # Without a preloaded model, no engine is known until the first request.
    while status.role == "node" and not status.engines:
        await asyncio.sleep(1)
        status = gateway.fleet.status()
    for engine in status.engines:
        if engine.advice:
            print(printable(slow_engine(engine.name, engine.advice)), end="\n\n", flush=True)


def _curl_line(url: str, model: ModelStatus, keyed: bool) -> str:
    hello = {"role": "user", "content": "Hello!"}
    examples: dict[Kind, tuple[str, Json]] = {
        Kind.CHAT: ("chat/completions", {"messages": [hello], "max_tokens": 64}),
        Kind.EMBEDDING: ("embeddings", {"input": "Hello!"}),
        Kind.RERANK: ("rerank", {"query": "llama", "documents": ["a camelid", "a teapot"]}),
    }
    path, body = examples[model.kind or Kind.CHAT]
    key = ' -H "Authorization: Bearer $KEY"' if keyed else ""
    return f"curl {url}/v1/{path}{key} -d {shlex.quote(orjson.dumps({'model': model.name, **body}).decode())}"
