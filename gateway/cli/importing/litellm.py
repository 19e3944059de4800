"""Reads a config of LiteLLM's proxy: its deployments, fallbacks, aliases and master key."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from gateway.checks.parameters import TUNING
from gateway.cli.importing.draft import Draft, Foreign
from gateway.core.types import Json

_VARIABLE = "os.environ/"
# Where each of LiteLLM's providers serves OpenAI's API, unless a deployment has an `api_base`.
_BASES = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "cerebras": "https://api.cerebras.ai/v1",
    "deepseek": "https://api.deepseek.com/v1",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "xai": "https://api.x.ai/v1",
    "ollama": "http://localhost:11434",
} | dict.fromkeys(("azure", "hosted_vllm", "litellm_proxy", "llamafile", "lm_studio", "openai_like"), "")
_SAME = {"ollama_chat": "ollama", "custom_openai": "openai", "text-completion-openai": "openai"}
_BY_NAME = {"anthropic": "claude", "openai": r"(chat|ft:)?gpt|o\d|text-emb"}  # where no provider is given
_KINDS = {None: None, "chat": None, "completion": None, "embedding": "embedding", "rerank": "rerank"}


def convert(config: Foreign, environ: Mapping[str, str], draft: Draft) -> None:
    general, shared, router = map(config.section, ("general_settings", "litellm_settings", "router_settings"))
    draft.note("For clients to need no change, stop LiteLLM and add `port: 4000`.")
    if master := general.take("master_key", str):
        draft.set("api_keys", [{"name": "master", "admin": True} | _key(master, "key")])
        draft.note("Not carried over: virtual keys, which are in a database. List them in `api_keys_file`.")
    variables = {key: str(it) for key, it in config.section("environment_variables").rest.items() if it}
    credentials = [
        Foreign(it, config.file, "credential_list.") for it in config.take("credential_list", list)
    ]
    stored = {each.take("credential_name", str): each.take("credential_values", dict) for each in credentials}
    common = {"api_base": shared.take("api_base", str), "api_key": shared.take("api_key", str)}
    groups: dict[str, list[str]] = {}
    for at, given in enumerate(config.take("model_list", list)):
        entry = Foreign(given, config.file, f"model_list.{at}.")
        name, params = entry.take("model_name", str) or "", entry.section("litellm_params")
        params.rest |= stored.get(params.take("litellm_credential_name", str), {})
        try:
            server = _server(name, params, common, {**environ, **variables})
            _deploy(draft, name, groups.setdefault(name, []), server, entry, params)
        except ValueError as error:
            draft.leave_out(name, f"{error}.")
    for alias, target in router.take("model_group_alias", dict).items():
        target = target.get("model") if isinstance(target, dict) else target
        if found := _find(draft, target, f"the alias {alias}"):
            draft.extend(found, aliases=[alias])
    for section in (shared, router):
        _fall_back(draft, section)
    draft.note_unread(config)


def _server(name: str, params: Foreign, common: Json, environ: Mapping[str, str]) -> Json:
    """Raises ValueError for a deployment that OpenAI's API cannot reach."""
    model, provider = params.take("model", str) or "", params.take("custom_llm_provider", str)
    if not provider:
        known = next((each for each, names in _BY_NAME.items() if re.match(names, model)), "")
        provider = model.partition("/")[0] if "/" in model else known
    model, provider = model.removeprefix(f"{provider}/"), _SAME.get(provider, provider)
    if "*" in name + model:
        raise ValueError("name each model that the wildcard stands for")
    if provider not in _BASES:
        raise ValueError(f"its provider ({provider or model}) is not known to serve OpenAI's API")
    if not model:
        raise ValueError("it names no model of its provider")
    prefix = provider.upper()
    base = params.take("api_base", str) or params.take("base_url", str) or common["api_base"]
    base = base or environ.get(f"{prefix}_BASE_URL") or environ.get(f"{prefix}_API_BASE")
    key = params.take("api_key", str) or common["api_key"]
    is_hosted = provider == "azure" or (base or _BASES[provider]).rstrip("/") == _BASES[provider] != ""
    if not key and provider != "ollama" and (is_hosted or f"{prefix}_API_KEY" in environ):
        key = f"{_VARIABLE}{prefix}_API_KEY"
    url = base or _BASES[provider] or f"{_VARIABLE}{prefix}_API_BASE"
    if url.startswith(_VARIABLE) and not (url := environ.get(variable := url.removeprefix(_VARIABLE))):
        raise ValueError(f"set {variable}, which holds its address, and import again")
    if provider == "ollama" and not urlsplit(url).path.strip("/"):
        url = url.rstrip("/") + "/v1"
    if provider == "azure":
        url = re.sub(r"(?<!/)/openai(/.*)?$", "", url).rstrip("/") + "/openai/v1"
    return {"api": "openai", "urls": [url], "remote_model": model} | (_key(key, "api_key") if key else {})


def _deploy(draft: Draft, name: str, group: list[str], server: Json, entry: Foreign, params: Foreign) -> None:
    """Deployments of a name are one model if only their URLs differ. Else the later ones are fallbacks."""
    info = entry.section("model_info")
    if (mode := info.take("mode", str)) not in _KINDS:
        raise ValueError(f"the gateway does not serve {mode}")
    tuning = {key: params.rest.pop(key) for key in sorted(params.rest.keys() & {*TUNING, "reasoning_effort"})}
    keys = {"kind": _KINDS[mode], "context": info.take("max_input_tokens", int)}
    keys |= {"slots": params.take("max_parallel_requests", int), "defaults": tuning}
    wanted = {key: value for key, value in (server | keys).items() if value} | {"urls": None}
    if twin := next((each for each in group if draft.models[each] | {"urls": None} == wanted), None):
        draft.extend(twin, urls=server["urls"])
    elif draft.add(own := f"{name}-deployment-{len(group) + 1}" if group else name, server, **keys):
        if group:
            draft.extend(name, fallback=[own])
            draft.note(f"Not carried over: balancing. This deployment is a fallback of {name}.", own)
        group.append(own)
    else:
        return
    if not urlsplit(server["urls"][0]).path.strip("/"):
        draft.note("Its URL has no path, so it is called under /v1. LiteLLM called its root.", twin or own)
    draft.note_unread(entry, twin or own)


def _fall_back(draft: Draft, section: Foreign) -> None:
    rules = [*section.take("fallbacks", list), *section.take("context_window_fallbacks", list)]
    for given in (*rules, {"*": section.take("default_fallbacks", list)}):
        rule = Foreign(given, section.file, "fallbacks.")
        for name in list(rule.rest):
            found = (_find(draft, each, f"a fallback of {name}") for each in rule.take(name, list))
            targets = [*filter(None, found)]
            others = [each for each in draft.models if each not in targets]
            for model in others if name == "*" else filter(None, [_find(draft, name, "fallbacks")]):
                draft.extend(model, fallback=targets)


def _find(draft: Draft, name: object, what: str) -> str | None:
    if not (found := draft.find(name)):
        draft.note(f"Not carried over: {what}, since {name} is no model here.")
    return found


def _key(secret: str, key: str) -> Json:
    return {f"{key}_env": secret.removeprefix(_VARIABLE)} if secret.startswith(_VARIABLE) else {key: secret}
