"""The real `llama-gateway serve` command, run in a process of its own."""

import contextlib
import json
import os
import re
import resource
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import yaml

CHAT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
RERANK = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
TOOLS_TEMPLATE = Path(__file__).parents[1] / "cases" / "tools.jinja"
ONE_THREAD = ["--threads", "1"]
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # trusts nobody, and saves reading the system's roots
MEMORY_CAP = 6 * 2**30  # of each process: some hostile requests take all there is from a bare server


def chat_model(**changes):
    args = [*ONE_THREAD, "--chat-template-file", str(TOOLS_TEMPLATE)]
    return {"source": CHAT, "context": 1024, "slots": 2, "args": args} | changes


def starters():
    return {
        "chat": chat_model(preload=True, aliases=["gpt-4o-mini"]),
        "embed": {"source": EMBED, "args": ONE_THREAD},
        "rerank": {"source": RERANK, "args": ONE_THREAD},
    }


def until(condition, seconds=60):
    """The first true value of `condition`. The limit only keeps a failure from hanging."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never held"
        time.sleep(min(max(0.02, waited / 50), 0.1))  # asking costs as much as what is waited for
    return value


class Served:
    """A context manager. `config` is the YAML file's content; `port: 0` is implied."""

    program = ("-m", "gateway")

    def __init__(self, config, env=None, key=None, wait_ready=True):
        self._folder = tempfile.TemporaryDirectory(prefix="served-")
        self.folder = Path(self._folder.name)
        self.config_file = self.folder / "gateway.yaml"
        self._log_file = self.folder / "log"
        self._env, self._key, self._wait_ready = env or {}, key, wait_ready
        self.write_config(config)

    def __enter__(self):
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *self.program, "serve", "--config", str(self.config_file)],
                stdout=log,
                stderr=log,
                env=os.environ | {"XDG_STATE_HOME": str(self.folder / "state")} | self._env,
            )
        try:
            if sys.platform == "linux":
                resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            self.url = until(lambda: self._alive() and re.search(r'"url":"([^"]+)"', self.log))[1]
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self.http = httpx.Client(
                base_url=self.url, timeout=120, headers=headers, trust_env=False, verify=NO_TLS
            )
            if self._wait_ready:
                until(lambda: self._alive() and self.http.get("/ready").status_code == 200, 280)
        except BaseException:
            self.process.kill()
            print(self.log)
            raise
        return self

    def __exit__(self, *exc):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        log = self.log
        self._folder.cleanup()
        assert '"exception"' not in log and "Traceback" not in log, log[-6000:]

    @property
    def log(self):
        return self._log_file.read_text()

    def write_config(self, config):
        self.config = config
        self.config_file.write_text(yaml.safe_dump({"port": 0} | config))

    def reconfigure(self, config):
        self.write_config(config)
        self.http.post("/admin/reload").raise_for_status()

    def post(self, path, body, **options):
        return self.http.post(path, content=json.dumps(body), **options)

    def model(self, name):
        return next(model for model in self.http.get("/status").json()["models"] if model["name"] == name)

    def pids(self, name):
        return [replica["pid"] for replica in self.model(name)["replicas"] if replica["state"] == "ready"]

    def backend(self, name):
        """A client of the backend itself."""
        self.post("/tokenize", {"model": name, "content": ""})
        path = psutil.Process(self.pids(name)[0]).cmdline()[-1]
        return httpx.Client(
            transport=httpx.HTTPTransport(uds=path, verify=NO_TLS), base_url="http://backend", timeout=120
        )

    def signal_busy(self, name, number=signal.SIGKILL):
        """Signals the backend that is serving a request, and returns its pid."""
        replicas = until(
            lambda: [r for r in self.model(name)["replicas"] if r["busy"] and r["state"] == "ready"]
        )
        with contextlib.suppress(ProcessLookupError):
            os.kill(replicas[0]["pid"], number)
        return replicas[0]["pid"]

    def metric(self, name, **labels):
        """The sum of the samples of `llama_gateway_<name>` that have these labels."""
        samples = re.findall(
            rf"^llama_gateway_{name}(\{{.*\}})? (\S+)$", self.http.get("/metrics").text, re.M
        )
        return sum(
            float(value) for found, value in samples if all(f'{k}="{v}"' in found for k, v in labels.items())
        )

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True
