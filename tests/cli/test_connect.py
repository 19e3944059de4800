"""What `connect` prints. tests/clients/test_agents.py gives it to the agents."""

import json
import subprocess
import tomllib

import pytest
from structlog.testing import capture_logs

from gateway.cli.connect import connect
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError
from tests.support.scripted import Scripted, whole

ODD_NAME = "o/it's\"$(x)`y`\\#?%41😀"


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.delenv("LLAMA_GATEWAY_KEY", raising=False)

    async def run(agent, client=None, model=None, settings=None):
        url = client and str(client.make_url("/v1"))
        capsys.readouterr()
        with capture_logs():  # of the gateway in this process
            assert await connect(settings or Settings(), agent, url, model) == 0
        return capsys.readouterr()

    return run


def exported(lines, name):
    return subprocess.check_output(["sh", "-c", f'{lines}printf %s "${name}"'], text=True)


async def test_each_agent_gets_the_context_that_only_a_load_can_tell(fronted, printed):
    async with fronted(Scripted(whole("a"), n_ctx=70_000)) as client:
        codex = tomllib.loads((await printed("codex", client)).out)
        claude, opencode = (
            await printed("claude", client),
            json.loads((await printed("opencode", client)).out),
        )
        base = str(client.make_url("/v1"))
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], codex["model_context_window"], provider["base_url"]) == ("chat", 70_000, base)
    assert provider["stream_idle_timeout_ms"] >= 1_800_000 and "env_key" not in provider
    assert exported(claude.out, "CLAUDE_CODE_MAX_CONTEXT_TOKENS") == "70000" and "Warning" not in claude.err
    assert opencode["provider"]["llama-gateway"]["models"]["chat"]["limit"]["context"] == 70_000


async def test_a_name_stays_text_and_a_small_context_is_warned_about(fronted, printed):
    other = {ODD_NAME: {"urls": ["http://unused"], "context": 4096, "kind": "chat", "aliases": ["claude-*"]}}
    async with fronted(Scripted(), models=other) as client:
        claude, codex = await printed("claude", client, "claude-x"), await printed("codex", client, ODD_NAME)
    assert exported(claude.out, "ANTHROPIC_MODEL") == tomllib.loads(codex.out)["model"] == ODD_NAME
    assert "context of 4096 tokens" in claude.err


@pytest.mark.parametrize(
    ("model", "said"),
    [(None, "--model: chat, other"), ("chatt", "the nearest is 'chat'"), ("embed", "is for embedding")],
)
async def test_a_wrong_choice_of_model_is_explained(fronted, printed, model, said):
    unused = {"urls": ["http://unused"], "context": 512}
    async with fronted(
        Scripted(), models={"other": unused, "embed": unused | {"kind": "embedding"}}
    ) as client:
        with pytest.raises((ConfigError, GatewayError), match=said):
            await printed("codex", client, model)


async def test_before_the_gateway_runs_a_stated_context_will_do(printed, unused_tcp_port):
    models = {"stated": {"source": "a.gguf", "context": 32768}, "open": {"source": "b.gguf"}}
    settings = Settings.model_validate({"port": unused_tcp_port, "models": models, "api_keys": ["hush"]})
    result = await printed("codex", model="stated", settings=settings)
    assert tomllib.loads(result.out)["model_context_window"] == 32768
    assert 'env_key = "LLAMA_GATEWAY_KEY"' in result.out and "hush" not in result.out + result.err
    with pytest.raises(ConfigError, match="no gateway answers"):
        await printed("codex", model="open", settings=settings)
