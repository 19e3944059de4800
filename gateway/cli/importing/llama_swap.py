"""Reads a config of llama-swap: its macros, models, filters, peers, groups and keys."""

import re
from collections.abc import Mapping
from typing import Any

from gateway.cli.importing.command_line import add_server
from gateway.cli.importing.draft import Draft, Foreign
from gateway.config.load import MAX_EXPANDED, ConfigError
from gateway.core.types import Json

_VARIABLE = re.compile(r"\$\{env\.(\w+)\}")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)
_DEEPEST = 32  # macros within macros


class _Macros:
    """Expands `${name}` and `${env.NAME}`, within one budget for the file. An unknown one stays as it is."""

    def __init__(self, config: Foreign, environ: Mapping[str, str]) -> None:
        self._file, self._left, self._shared = config.file, MAX_EXPANDED, config.take("macros", dict)
        # A secret is not copied from the environment into what is printed.
        self._variables = {f"env.{name}": environ[name] for name in environ if not _SECRET.search(name)}

    def expanded(self, value: Any, own: Json, depth: int = 0, is_key: bool = False) -> Any:
        if isinstance(value, list):
            return [self.expanded(each, own, depth, is_key) for each in value]
        if isinstance(value, dict):
            return {
                self.expanded(key, own): self.expanded(each, own, depth, key.lower().startswith("apikey"))
                for key, each in value.items()
            }

        def replacement(found: re.Match[str]) -> str:
            macro = own.get(found[1], self._shared.get(found[1]))
            text = str(macro).lower() if isinstance(macro, bool) else str(macro)
            if macro is None:
                text = found[0] if is_key else self._variables.get(found[1], found[0])
            self._left -= 16 + len(text)
            if self._left < 0 or depth > _DEEPEST:
                raise ConfigError(f"{self._file}: the macro {found[1]} holds itself, or expands to too much")
            return text if macro is None else str(self.expanded(text, own, depth + 1, is_key))

        return re.sub(r"\$\{([\w.-]{1,200})\}", replacement, value) if isinstance(value, str) else value


def convert(config: Foreign, environ: Mapping[str, str], draft: Draft) -> None:
    macros, models = _Macros(config, environ), config.take("models", dict)
    config.rest = macros.expanded(config.rest, {})
    keys = dict.fromkeys(map(str, config.take("apiKeys", list)))
    draft.set("api_keys", [_key(each, "key") for each in keys])
    draft.set("model_defaults", {"keep_alive": config.take("globalTTL", int) or -1})
    if seconds := config.take("healthCheckTimeout", int):
        draft.set("timeouts", {"load": max(seconds, 15)})
    if level := config.take("logLevel", str):
        draft.set("log_level", "warning" if level.lower() == "warn" else level)
    for name, given in models.items():
        model = Foreign(given, config.file, f"models.{name}.")
        # Comments go first, or a macro of several lines in one would become part of the command.
        model.rest["cmd"] = re.sub(r"(?m)^[ \t]*#.*", "", model.take("cmd", str) or "")
        own = model.take("macros", dict) | {"MODEL_ID": name}
        model.rest = macros.expanded(model.rest, own)
        _add_model(draft, name, model)
    for name, given in config.take("peers", dict).items():
        _add_peer(draft, name, Foreign(given, config.file, f"peers.{name}."))
    _schedule(draft, config)
    draft.note_unread(config)


def _add_model(draft: Draft, name: str, model: Foreign) -> None:
    proxy = model.take("proxy", str)
    try:
        added = add_server(draft, name, model.take("cmd", str), model.file.absolute().parent)
        if added is None and (not proxy or "${" in proxy):
            raise ValueError("it does not run llama-server. Start it yourself, and use `api: openai`")
    except ValueError as error:
        draft.leave_out(name, f"{error}.")
        return
    if added is None:
        added = draft.add(name, _remote(proxy), remote_model=model.take("useModelName", str))
        draft.note(f"The gateway runs only llama-server: start the `cmd` of {name} yourself.", name)
    elif added:
        for variable, _, value in (str(each).partition("=") for each in model.take("env", list)):
            if "${" in value:
                draft.note(f"Not carried over: env {variable}. Set it where the gateway runs.", name)
            else:
                draft.extend(name, env={variable: value})
    if added:
        ttl = model.take("ttl", int)
        draft.extend(name, keep_alive=None if ttl in (None, -1) else ttl or -1)
        _filter(draft, name, model.section("filters"))
        variants = [each for each, entry in draft.models.items() if "base" in entry]
        draft.extend(name, aliases=[each for each in model.take("aliases", list) if each not in variants])
        draft.note_unread(model, name)


def _filter(draft: Draft, name: str, filters: Foreign) -> None:
    draft.extend(name, overrides=filters.take("setParams", dict))
    by_name = filters.section("setParamsByID")
    for variant in list(by_name.rest):
        if variant == name:
            draft.extend(name, overrides=by_name.take(variant, dict))
        else:
            draft.add(variant, {"base": name}, overrides=by_name.take(variant, dict))


def _add_peer(draft: Draft, peer_name: str, peer: Foreign) -> None:
    server, key = _remote(peer.take("proxy", str) or ""), peer.take("apiKey", str)
    overrides = peer.section("filters").take("setParams", dict)
    for each in map(str, peer.take("models", list)):
        name, aliases = f"{peer_name}/{each}", [] if draft.find(each) else [each]
        if draft.add(name, server | {"remote_model": each}, aliases=aliases, overrides=overrides):
            draft.extend(name, **(_key(key, "api_key") if key else {}))
            draft.note_unread(peer, name)


def _schedule(draft: Draft, config: Foreign) -> None:
    """Groups become the most models that they let run at once. With none, that is one."""
    router = config.section("routing").section("router")
    settings = router.section("settings")
    by_matrix = router.take("use", str) == "matrix" or "matrix" in config.rest
    groups = config.take("groups", dict) or ({} if by_matrix else settings.take("groups", dict))
    ungrouped, most = {name for name, model in draft.models.items() if "source" in model}, 0
    for name, given in groups.items():
        group = Foreign(given, config.file, f"groups.{name}.")
        members = ungrouped.intersection(map(draft.find, group.take("members", list)))
        together = group.take("swap", bool) is False or len(members) == 1
        ungrouped, most = ungrouped - members, most + (len(members) if together else bool(members))
        for member in sorted(members) if together and group.take("persistent", bool) else ():
            draft.extend(member, pinned=True)
    if groups or by_matrix:
        draft.note("Not carried over: which models may run together. Here, as many stay loaded as fit.")
    for each in config.section("hooks").section("on_startup").take("preload", list):
        if found := draft.find(each):
            draft.extend(draft.models[found].get("base", found), preload=True)
        else:
            draft.note(f"Not carried over: the preload of {each}, which is no model here.")
    if not by_matrix and (most := most + bool(ungrouped)):
        at_start = [
            it for it in draft.models.values() if "source" in it and it.keys() & {"preload", "pinned"}
        ]
        draft.set("max_loaded", max(most, len(at_start)))
        draft.note("`max_loaded` is what llama-swap allowed. Without it, memory alone decides.")


def _remote(proxy: str) -> Json:
    return {"api": "openai", "urls": [f"{proxy.rstrip('/')}/v1"]}


def _key(secret: str, key: str) -> Json:
    if found := _VARIABLE.fullmatch(secret):
        return {f"{key}_env": found[1]}
    if "${" in secret:
        raise ConfigError("cannot import the keys: one has an unknown macro, or a variable within other text")
    return {key: secret}
