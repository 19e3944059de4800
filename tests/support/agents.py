"""What the tests of the Anthropic and Responses routes share."""

import contextlib
import subprocess
import tempfile

import httpx

from tests.support.models.puppet import HOLLOW_CALL, puppet_model
from tests.support.served import CHAT, Served, chat_model, until

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FILLER = "many words " * 60


def own_gateway():
    """One that a test may disturb. Only `chat` is a real model. `short` truncates, and `caller` calls."""
    models = {
        "chat": chat_model(preload=True, slots=1),
        "short": puppet_model(context=256, overflow="truncate"),
        "caller": puppet_model(HOLLOW_CALL),
    }
    return Served({"models": models})


@contextlib.contextmanager
def bare_server(fetched):
    """A client of a llama-server with no gateway before it, which serves the same model as `chat`."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/bare.sock"
        command = [fetched[None].server, "--model", fetched[CHAT], "--alias", "chat", "--host", socket]
        command += ["--ctx-size", "1024", "--parallel", "1", *chat_model()["args"]]
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
            httpx.Client(
                transport=httpx.HTTPTransport(uds=socket), base_url="http://bare", timeout=120
            ) as http,
        ):
            try:
                until(lambda: _is_up(http))
                yield http
            finally:
                server.kill()


def _is_up(http):
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").status_code == 200
    return False
