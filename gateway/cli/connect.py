"""`llama-gateway connect`: prints a coding agent's settings. Remarks go to standard error."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from gateway.cli.agents import AGENTS, Target
from gateway.cli.remote import KEY_VARIABLE, NoGateway, Remote
from gateway.cli.serving.serve import own_url
from gateway.config.load import ConfigError
from gateway.config.settings import Settings
from gateway.core.model import Kind
from gateway.fleet.base import check_kind, not_found


async def connect(settings: Settings, name: str, url: str | None, model: str | None) -> int:
    agent, remote = AGENTS[name], Remote.of(settings, url)
    try:
        target = await _served(remote, model)
    except NoGateway:
        if url or not (configured := _configured(settings, remote, model)):
            raise
        target = configured
        _remark(f"No gateway answers at {remote.url} yet, so the context is the one in the config.")
    if not url:
        target = replace(target, url=own_url(settings, named=True))
    if target.context < agent.least_context:
        _remark(
            f"Warning: `{target.model}` has a context of {target.context} tokens, and {name} needs about "
            f"{agent.least_context}. Raise the model's `context`, and run this again."
        )
    _remark(agent.where + (f" Set {KEY_VARIABLE} to your key." if target.keyed else ""))
    print(agent.settings(target))
    return 0


async def _served(remote: Remote, name: str | None) -> Target:
    if name is None:
        listed = (await remote.ask("/v1/models"))["data"]
        chats = [each for each in listed if each["kind"] in (Kind.CHAT, None)]
        with_tools = [each for each in chats if "tools" in each["capabilities"]]
        name = _only([each["id"] for each in with_tools or chats])
    path = f"/v1/models/{quote(name, safe='')}"
    model = await remote.ask(path)
    if not (model["context_length"] and model["kind"]) and not model["loaded"]:
        _remark(f"Loading `{model['id']}` to learn its context.")
        await remote.ask("/tokenize", {"model": model["id"], "content": ""}, seconds=None)
        model = await remote.ask(path)
    check_kind(model["id"], model["kind"] and Kind(model["kind"]), Kind.CHAT)
    if not model["context_length"]:  # a front hears of a load a moment later
        advice = "run this again, or with `api: openai` set its `context`"
        raise ConfigError(f"the gateway does not know the context of `{model['id']}`; {advice}")
    if "tools" not in (can := model["capabilities"]):
        _remark(f"Warning: the chat template of `{model['id']}` takes no tools, which an agent needs.")
    context = int(model["context_length"])
    return Target(remote.url, model["id"], context, bool(remote.key), "vision" in can, "thinking" in can)


def _configured(settings: Settings, remote: Remote, name: str | None) -> Target | None:
    """None unless the config says enough."""
    if not any(model.context for model in settings.models.values()):
        return None
    chats = [each for each, model in settings.models.items() if model.kind in (Kind.CHAT, None)]
    if not (found := settings.names.find(name or _only(chats))):
        raise not_found(name or "", settings.models)
    model = settings.models[settings.base_of(found)]
    if not model.context:
        return None
    return Target(remote.url, found, model.context, bool(remote.key), bool(model.mmproj))


def _only(names: Sequence[str]) -> str:
    if len(names) != 1:
        choose = f"choose a model with --model: {', '.join(sorted(names)[:20])}"
        raise ConfigError(choose if names else "no chat model is on offer")
    return names[0]


def _remark(text: str) -> None:
    print(text, file=sys.stderr)
