"""The settings that point each coding agent at a model. docs/guide/3-clients.md gives the reasons."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from gateway.cli.remote import KEY_VARIABLE

PROVIDER = "llama-gateway"
# Agents take a quiet stream for a dead one, pings or not. A load, a queue and a long prompt are all quiet.
PATIENCE_MS = 3_600_000


@dataclass(frozen=True)
class Target:
    """The gateway and the model that an agent is pointed at."""

    url: str
    model: str
    context: int
    keyed: bool
    vision: bool = False
    thinking: bool = False

    @property
    def output(self) -> int:
        """The part of the context that is kept free for an answer."""
        return min(self.context // 8, 32_000)


@dataclass(frozen=True)
class Agent:
    settings: Callable[[Target], str]
    where: str
    least_context: int  # below this, its own prompt leaves too little room to work


def _codex(target: Target) -> str:
    key = f'\nenv_key = "{KEY_VARIABLE}"' if target.keyed else ""
    return f"""\
model = {_toml(target.model)}
model_provider = "{PROVIDER}"
model_context_window = {target.context}
model_auto_compact_token_limit = {target.context - 2 * target.output}
web_search = "disabled"
check_for_update_on_startup = false

[model_providers.{PROVIDER}]
name = "{PROVIDER}"
base_url = {_toml(target.url + "/v1")}
wire_api = "responses"
stream_idle_timeout_ms = {PATIENCE_MS}{key}

[features]
apps = false
plugins = false

[analytics]
enabled = false

[feedback]
enabled = false"""


def _claude(target: Target) -> str:
    models = ("MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_HAIKU_MODEL")
    variables = {
        "ANTHROPIC_BASE_URL": shlex.quote(target.url),
        "ANTHROPIC_AUTH_TOKEN": f'"${KEY_VARIABLE}"' if target.keyed else "unused",
        **{f"ANTHROPIC_{name}": shlex.quote(target.model) for name in models},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.output,
        "API_TIMEOUT_MS": PATIENCE_MS,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "DISABLE_TELEMETRY": 1,
        "DISABLE_AUTOUPDATER": 1,
    }
    return "\n".join(f"export {name}={value}" for name, value in variables.items())


def _opencode(target: Target) -> str:
    model = {
        "limit": {"context": target.context, "output": target.output},
        "tool_call": True,
        "reasoning": target.thinking,
        "modalities": {"input": ["text", "image"] if target.vision else ["text"], "output": ["text"]},
    }
    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if target.keyed else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "timeout": PATIENCE_MS} | key,
        "models": {target.model: model},
    }
    settings = {"model": f"{PROVIDER}/{target.model}", "provider": {PROVIDER: provider}}
    return json.dumps(settings | {"autoupdate": False, "share": "disabled"}, indent=2)


def _toml(text: str) -> str:
    """TOML has JSON's escapes, except for surrogate pairs."""
    return json.dumps(text, ensure_ascii=False)


AGENTS = {
    "codex": Agent(_codex, "Put this in ~/.codex/config.toml, its first block above any [table].", 16_384),
    "claude": Agent(_claude, "Run these lines in the shell in which you start Claude Code.", 49_152),
    "opencode": Agent(_opencode, "Put this in opencode.json, in your project or ~/.config/opencode.", 16_384),
}
