"""Starts the servers that are measured, each on a free loopback port, and stops them again."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from benchmarks.client import Broken
from benchmarks.meter import Meter
from gateway.config.settings import Settings
from gateway.store.store import Store
from tests.support.served import CHAT, ONE_THREAD, Served

LITELLM_VERSION = "1.108.22"
START_SECONDS = 180
CONTEXT = 1024
SLOTS = 4
NGINX_CONFIG = """
daemon off;
worker_processes 1;
pid nginx.pid;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    client_body_buffer_size 1m;
    upstream backends {{ {upstream} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://backends;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


@dataclass(frozen=True, slots=True)
class Peer:
    url: str
    meter: Meter


@dataclass(frozen=True, slots=True)
class Starter:
    server: Path
    library: Path | None
    model: Path


async def fetch_starter() -> Starter:
    store = Store()
    engine = await store.engine(Settings().llama_build)
    return Starter(engine.server, engine.library, await store.fetch(CHAT))


@contextlib.contextmanager
def modelless(context: int = 32_768, tokenizer: str | None = None) -> Iterator[Peer]:
    port = _free_port()
    command = [sys.executable, "-m", "benchmarks.modelless", "--port", port, "--context", context]
    with _running([*command, *(["--tokenizer", tokenizer] if tokenizer else [])], port) as peer:
        yield peer


def gateway_before(backend: Peer, key: str | None = None) -> Served:
    """The real command with its defaults: every check is on, and it logs each request."""
    models = {"chat": {"urls": [backend.url], "preload": True}}
    return Served({"models": models, "api_keys": [key] if key else []}, key=key)


def gateway_on(starter: Starter, replicas: int = 1) -> Served:
    model = {"source": str(starter.model), "context": CONTEXT, "slots": SLOTS, "args": ONE_THREAD}
    return Served({"models": {"chat": model | {"replicas": replicas, "preload": True}}})


@contextlib.contextmanager
def llama_server(starter: Starter, as_router: bool = False) -> Iterator[Peer]:
    """With the flags that the gateway gives its own. A router loads the model at the first request."""
    port = _free_port()
    flags = ["--ctx-size", CONTEXT * SLOTS, "--parallel", SLOTS, "--jinja", "--device", "none", *ONE_THREAD]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "chat.gguf")
        model.symlink_to(starter.model)
        source = ["--models-dir", folder] if as_router else ["--model", model]
        command = [starter.server, *source, *flags, "--offline", "--port", port]
        with _running(command, port, env={"LLAMA_CACHE": folder}) as peer:
            yield peer


@contextlib.contextmanager
def nginx(backends: Sequence[Peer], keepalive: bool = True) -> Iterator[Peer]:
    port = _free_port()
    upstream = "".join(f"server {backend.url.removeprefix('http://')}; " for backend in backends)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "nginx.conf")
        config.write_text(NGINX_CONFIG.format(port=port, upstream=upstream + "keepalive 64;" * keepalive))
        with _running([_find_nginx(), "-p", folder, "-c", config, "-e", "stderr"], port) as peer:
            yield peer


def nginx_version() -> str:
    return (
        subprocess.run([_find_nginx(), "-v"], capture_output=True, text=True).stderr.split("/")[1].split()[0]
    )


@contextlib.contextmanager
def litellm(backend: Peer, key: str) -> Iterator[Peer]:
    program, port = _install_litellm(), _free_port()
    route = {"model": "openai/chat", "api_base": f"{backend.url}/v1", "api_key": "none"}
    settings = {
        "model_list": [{"model_name": "chat", "litellm_params": route}],
        "general_settings": {"master_key": key},
        "litellm_settings": {"telemetry": False},
    }
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "litellm.yaml")
        config.write_text(yaml.safe_dump(settings))
        command = [program, "--config", config, "--host", "127.0.0.1", "--port", port, "--telemetry", "False"]
        with _running(command, port, "/health/liveliness", offline) as peer:
            yield peer


def _install_litellm() -> Path:
    """In an environment of its own, because its proxy pins many of the gateway's dependencies."""
    home = Store().root / "tools" / f"litellm-{LITELLM_VERSION}"
    if not (done := home / "installed").exists():
        print(f"Installing LiteLLM {LITELLM_VERSION} in {home}", flush=True)
        uv, wanted = [sys.executable, "-m", "uv", "--quiet"], f"litellm[proxy]=={LITELLM_VERSION}"
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, home], check=True)
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", home, wanted], check=True)
        done.touch()
    return home / "bin" / "litellm"


def _find_nginx() -> str:
    if found := shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
        return found
    raise Broken("nginx is not installed; on Debian, run `apt-get install nginx-light`")


@contextlib.contextmanager
def _running(
    command: Sequence[object], port: int, health: str = "/health", env: Mapping[str, str] | None = None
) -> Iterator[Peer]:
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log, httpx.Client(base_url=url, trust_env=False) as http:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
            process_group=0,
        )
        try:
            give_up = time.monotonic() + START_SECONDS
            while not _answers(http, health):
                if process.poll() is not None or time.monotonic() > give_up:
                    log.seek(0)
                    raise Broken(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield Peer(url, Meter(process.pid))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(http: httpx.Client, path: str) -> bool:
    try:
        return http.get(path).status_code == 200
    except httpx.TransportError:
        return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
