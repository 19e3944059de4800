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

import gguf
import httpx
import psutil
import yaml

from benchmarks.client import Broken
from benchmarks.meter import Meter
from gateway.config.load import Sources
from gateway.library import conda
from gateway.library.store import Store
from gateway.placement.devices import host_cores
from tests.support.served import CHAT, ONE_THREAD, Served

LITELLM_VERSION = "1.108.22"
OLLAMA_VERSION = "0.24"
USUAL_MODEL = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"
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
    engine = await store.engine(Sources(environ=os.environ).load().usual_engine)
    return Starter(engine.server, engine.library, await store.fetch(CHAT))


async def usual_model() -> Path:
    """SmolLM2-1.7B as Q4_K_M, made once. The smaller SmolLM2s have widths that Q4_K cannot take."""
    store = Store()
    file = store.root / "tools" / "SmolLM2-1.7B-Instruct-Q4_K_M.gguf"
    if not file.exists():
        print(f"Making {file}", flush=True)
        program = (await fetch_starter()).server.with_name("llama-quantize")
        if not program.exists():  # `engine build` makes only what serving needs
            program = (await store.engine(9222)).server.with_name(program.name)
        file.parent.mkdir(exist_ok=True)
        draft = file.with_suffix(".partial")
        command = [program, "--allow-requantize", await store.fetch(USUAL_MODEL), draft, "Q4_K_M"]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        draft.replace(file)
    return file


@contextlib.contextmanager
def default_gateway(model: Path) -> Iterator[tuple[Peer, Path]]:
    """`llama-gateway serve FILE`, and the link to that file which names the model `chat`."""
    port = _free_port()
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, "chat.gguf")).symlink_to(model.absolute())
        command = [sys.executable, "-m", "gateway", "serve", "--port", port, link]
        with _running(
            command, port, "/ready", {"XDG_STATE_HOME": folder, "LLAMA_GATEWAY_CONFIG": ""}
        ) as peer:
            yield peer, link


def server_of(gateway: Peer) -> Path:
    """The program that its one backend runs."""
    (model,) = httpx.get(f"{gateway.url}/status", trust_env=False).json()["models"]
    return Path(psutil.Process(model["replicas"][0]["pid"]).exe())


@contextlib.contextmanager
def bare_server(server: Path, model: Path) -> Iterator[Peer]:
    """With its defaults, but no more threads than a container has cores."""
    port = _free_port()
    with _running(
        [server, "--model", model, "--offline", "--threads", host_cores(), "--port", port], port
    ) as peer:
        yield peer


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


def two_models(starter: Starter, folder: Path, layers: int) -> list[Path]:
    """The starter's first layers as `a`, and as `b` under another name, so that nobody takes them for one."""
    folder.mkdir()
    donor, files = gguf.GGUFReader(starter.model), [folder / "a.gguf", folder / "b.gguf"]
    for file in files:
        out, changed = gguf.GGUFWriter(file, "llama"), {"llama.block_count": layers}
        for key, field in donor.fields.items():
            if not key.startswith("GGUF.") and key not in ("general.architecture", "general.name"):
                out.add_key_value(key, changed.get(key) or field.contents(), *field.types)
        out.add_name(file.stem)
        for tensor in donor.tensors:
            if not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < layers:
                out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
    return files


@contextlib.contextmanager
def swapping_router(starter: Starter, models: Sequence[Path], context: int) -> Iterator[Peer]:
    port = _free_port()
    flags = ["--ctx-size", context, "--parallel", 1, "--jinja", "--device", "none", *ONE_THREAD]
    command = [
        starter.server,
        "--offline",
        "--models-dir",
        models[0].parent,
        "--models-max",
        1,
        *flags,
        "--port",
        port,
    ]
    with tempfile.TemporaryDirectory() as empty, _running(command, port, env={"LLAMA_CACHE": empty}) as peer:
        yield peer


async def fetch_ollama() -> Path:
    prefix = Store().root / "tools" / "ollama"
    await conda.install([f"ollama {OLLAMA_VERSION}.* cpu*"], prefix)
    return prefix / "bin" / "ollama"


@contextlib.contextmanager
def ollama(program: Path, models: Sequence[Path], context: int | None = None) -> Iterator[Peer]:
    """It is its own proxy, so it calls nobody.

    With a `context`, it has one model at a time, one thread and llama-server's attention. Else its defaults.
    """
    port = _free_port()
    with tempfile.TemporaryDirectory() as home:
        address = f"http://127.0.0.1:{port}"
        env = {"HOME": home, "OLLAMA_HOST": address, "HTTPS_PROXY": address, "OLLAMA_NO_CLOUD": "1"}
        limits = f"PARAMETER num_ctx {context}\nPARAMETER num_thread 1\n" if context else ""
        if context:
            env |= {
                "OLLAMA_MAX_LOADED_MODELS": "1",
                "OLLAMA_NUM_PARALLEL": "1",
                "OLLAMA_FLASH_ATTENTION": "1",
            }
        with _running([program, "serve"], port, "/", env) as peer:
            for file in models:
                recipe = Path(home, "Modelfile")
                recipe.write_text(f"FROM {file.resolve()}\n{limits}")
                subprocess.run(
                    [program, "create", file.stem, "-f", recipe], env=env, check=True, capture_output=True
                )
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
