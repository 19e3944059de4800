"""Reads the settings: flags win over the environment, which wins over the file."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from gateway.config import key_file, unlisted
from gateway.config.keys import ApiKey
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError, invalid
from gateway.core.types import Json

STARTER = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ENV_PREFIX = "LLAMA_GATEWAY_"
_ENV_ACCESS = ("allow_keyless", "cluster_secret", "api_keys")
ENV_KEYS = ("host", "port", "log_level", "llama_server", *_ENV_ACCESS, "state")
MAX_EXPANDED = 2**24  # characters that anchors, or the macros of an imported file, may come to
_PLAIN_WORDS = {
    "tuple_type": "write a list, like [a, b]",
    "dict_type": "write `key: value` entries here",
    "model_type": "write `key: value` entries here",
    "int_parsing": "write a whole number, like 4096",
    "int_from_float": "write a whole number, like 4096",
    "bool_parsing": "write true or false",
    "bool_type": "write true or false",
    "missing": "this key is required",
    "string_pattern_mismatch": "a name is 1 to 200 characters with no spaces",
}
_YAML_ADVICE = {
    "\\t": "; indent with spaces, not tabs",
    "'`'": "; leave out Markdown's ``` lines",
    "but got ':'": "; put text that holds a colon in quotes",
    "mapping values are not allowed": "; check the indentation, and put text that holds a colon in quotes",
}
_Found = tuple[ApiKey, SecretStr, Path | None]  # a key, its secret, and the file if that may be cut short


class ConfigError(Exception):
    """A fault for a user to mend. It has one line for each, naming file, key and fix."""


@dataclass(frozen=True)
class Sources:
    """Everything that settings are made from, kept so that a reload can read it again."""

    file: Path | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    flags: Json = field(default_factory=dict)
    models: tuple[str, ...] = ()
    named_files: list[Path] = field(default_factory=list)  # by the config last read, even if it was refused
    elsewhere: bool = False  # it is only being checked, perhaps where its variables are not set
    with_added: Callable[[Settings], Settings] | None = None  # offers more names for `models` to mean

    def load(self) -> Settings:
        if self.file and (advice := import_advice(self.file)):
            raise ConfigError(advice)
        text = read_text(self.file) if self.file else ""
        try:
            data = parse_yaml(text, self.file) if self.file else {}
            if tool := written_for(data):
                advice = f"`llama-gateway import {tool} {self.file}` prints one for the gateway"
                raise ConfigError(f"{self.file}: this is a config of {tool}; {advice}")
            if self.file and not (data or self.models):
                raise ConfigError(f"{self.file}: it is empty; list your `models` in it")
            return self._settings(data, text)
        except ConfigError as error:
            raise ConfigError(f"{odd_space(text, self.file)}{error}") from None

    def _settings(self, data: Json, text: str) -> Settings:
        origins = {}
        for key in ENV_KEYS:
            value = self.environ.get(ENV_PREFIX + key.upper())
            # Kubernetes sets the port to such a URL in every pod beside a Service named llama-gateway.
            if value and not (key == "port" and value.startswith("tcp://")):
                data[key] = value.replace(",", " ").split() if key == "api_keys" else value
                origins[key] = ENV_PREFIX + key.upper()
        data |= self.flags
        origins |= dict.fromkeys(self.flags, "the command line")
        try:
            file = self.file and self.file.absolute()
            context = {"folder": file.parent if file else Path.cwd(), "file": file, "text": text}
            settings = Settings.model_validate(data, context=context)
            settings = unlisted.with_models_dir(settings)
            if settings.models_dir and not settings.models and (advice := import_advice(settings.models_dir)):
                raise ValueError(f"models_dir: {advice}")
            settings = self.with_added(settings) if self.with_added and self.models else settings
            arguments = self.models or (() if self.file else (STARTER,))
            return self._with_keys(settings.with_models(unlisted.on_command_line(settings, arguments)))
        except ValidationError as error:
            lines = [_describe(fault, origins, self.file) for fault in error.errors()]
            raise ConfigError("\n".join(lines)) from None
        except (ValueError, OSError) as error:
            raise ConfigError(f"{self.file}: {error}" if self.file else str(error)) from None

    def named(self, settings: Settings) -> list[str]:
        """The names of the models that were given on the command line."""
        return [settings.names.exact(given) or unlisted.default_name(given) for given in self.models]

    def _with_keys(self, settings: Settings) -> Settings:
        """Gives every key its secret and a name."""
        self.named_files[:] = *settings.watched_paths, *settings.missing_files.values()
        keys = [self._secret_of(key) for key in settings.api_keys]
        if settings.api_keys_file:
            keys += _read_keys(settings.api_keys_file)
            if not keys:
                raise ValueError(
                    f"api_keys_file: {settings.api_keys_file} holds no key, and there is no other"
                )
        resolved = [key.completed(secret, number, end) for number, (key, secret, end) in enumerate(keys, 1)]
        _check_distinct(resolved)
        models = {
            name: model.model_copy(update={"api_key": self._variable(model.api_key_env, f"models.{name}")})
            for name, model in settings.models.items()
            if model.api_key_env
        }
        return settings.model_copy(update={"api_keys": tuple(resolved), "models": settings.models | models})

    def _secret_of(self, key: ApiKey) -> _Found:
        if key.key_env:
            return key, self._variable(key.key_env, "api_keys"), None
        if key.key_file:
            text = read_text(key.key_file)
            return key, _secret(text, f"api_keys: {key.key_file}"), _unended(key.key_file, text)
        assert key.key is not None
        return key, key.key, None

    def _variable(self, name: str, where: str) -> SecretStr:
        if not self.environ.get(name):
            if self.elsewhere:
                return SecretStr(f"the value of {name}")
            raise ValueError(f"{where}: the environment variable {name} is not set")
        return _secret(self.environ[name], f"{where}: the environment variable {name}")


def written_for(data: Json) -> str | None:
    """The other program whose config this is, if it is one."""
    top = {str(key).lower(): value for key, value in data.items()}
    models = top["models"].values() if isinstance(top.get("models"), dict) else ()
    keys = {str(key).lower() for model in models if isinstance(model, dict) for key in model}
    if "peers" in top or ("cmd" in keys and not keys & {"source", "urls"}):
        return "llama-swap"
    return "litellm" if top.keys() & {"model_list", "litellm_settings", "general_settings"} else None


def ollama_store_at(path: Path) -> Path | None:
    """Ollama's store, if the path is that, the folder above it, or one of the two in it."""
    near = (path, path / "models", *([path.parent] if path.name in ("blobs", "manifests") else ()))
    return next((each for each in near if all(os.path.isdir(each / x) for x in ("blobs", "manifests"))), None)  # noqa: PTH112


def import_advice(path: Path) -> str | None:
    store = ollama_store_at(path)
    return (
        f"{path} is Ollama's store; `llama-gateway import ollama {store}` prints a config" if store else None
    )


def cut_short(file: Path) -> ConfigError:
    return ConfigError(f"{file}: it may be cut short; if it is whole, end its last line with a line break")


def check_exposure(settings: Settings) -> None:
    """What must hold before the gateway listens."""
    if settings.is_front and not settings.cluster_secret:
        raise ConfigError(
            f"cluster_secret: a front needs its nodes' secret; set it here or in {ENV_PREFIX}CLUSTER_SECRET"
        )
    check_guarded(settings)


def check_guarded(settings: Settings) -> None:
    if not (settings.on_loopback or settings.is_guarded or settings.allow_keyless):
        raise ConfigError(
            f"host: {settings.host} lets anyone on the network in; run `llama-gateway keys add NAME` or set "
            "`api_keys`, or pass --allow-keyless (`allow_keyless: true`) if that is what you want"
        )


def _check_distinct(keys: list[ApiKey]) -> None:
    names: set[str | None] = {"anonymous"}
    owners: dict[SecretStr | None, str | None] = {}
    for key in keys:
        if key.name in names:
            raise ValueError(f"api_keys: the name `{key.name}` is taken; each key needs a name of its own")
        if key.key in owners:
            raise ValueError(f"api_keys: one key is listed twice, as `{owners[key.key]}` and `{key.name}`")
        names.add(key.name)
        owners[key.key] = key.name


def _read_keys(file: Path) -> list[_Found]:
    keys: list[_Found] = []
    text = read_text(file)
    lines, unended = text.splitlines(), _unended(file, text)
    for number, line in enumerate(lines, start=1):
        origin = f"api_keys_file: {file}:{number}"
        try:
            entry = key_file.entry_of(line)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
        if entry:
            is_last = number == len(lines)
            keys.append((_key(entry, origin), SecretStr(entry["key"]), unended if is_last else None))
    return keys


def _unended(file: Path, text: str) -> Path | None:
    """The file, if it may be cut short. Raises ConfigError if what is left of its last secret shows that."""
    if not key_file.is_unended(text) or key_file.is_mounted(file):
        return None
    *others, last = filter(None, map(str.split, key_file.without_comments(text).splitlines()))
    usual = max((len(words[0]) for words in others), default=8)
    if len(last) == 1 and len(last[0]) < min(usual // 2 + 1, key_file.UNGUESSABLE):
        raise cut_short(file)
    return file


def _secret(text: str, origin: str) -> SecretStr:
    _key({"key": text}, origin)
    return SecretStr(text.strip())


def _key(entry: Json, origin: str) -> ApiKey:
    try:
        return ApiKey.model_validate(entry)
    except ValidationError as error:
        fault = error.errors()[0]
        fields = [part for part in fault["loc"] if isinstance(part, str) and part not in ("key", "limits")]
        raise ValueError(": ".join((origin, *fields, message_of(fault)))) from None


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """YAML would read `007` as 7 and `010` as 8, and give no place for a wrong date."""
        kind = node.tag.rpartition(":")[2]
        odd = kind == "int" and re.fullmatch(r"0\d+", str(node.value))
        return node.value if odd or kind == "timestamp" else super().construct_object(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        """Lists hold text, and YAML would change the `on` of `[--flash-attn, on]`, or an alias `3.10`."""
        items = super().construct_sequence(node, deep)
        return [
            written.value if isinstance(written, yaml.ScalarNode) and item is not None else item
            for written, item in zip(node.value, items, strict=True)
        ]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that is given twice, where YAML would drop the first in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Refuses anchors that hold themselves, or that multiply a few lines into gigabytes."""
        pending, size = [node], 0
        while pending:
            each = pending.pop()
            size += 16 + len(each.value)
            if size > MAX_EXPANDED:
                raise yaml.MarkedYAMLError(problem="it is too large once its anchors are written out")
            if isinstance(each, yaml.CollectionNode):
                pending += chain(*each.value) if isinstance(each, yaml.MappingNode) else each.value
        return super().construct_document(node)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_yaml(text: str, path: Path) -> Json:
    try:
        data = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # The line itself is left out: it may hold a key.
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else str(path)
        advice = "".join(fix for sign, fix in _YAML_ADVICE.items() if sign in str(error.problem))
        raise ConfigError(f"{where}: {error.problem}{advice}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: not YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path}: expected `key: value` entries, such as `models:`")
    return data or {}


def parse_yaml(text: str, path: Path) -> Json:
    """Its top-level keys in lower case, without those that only hold anchors."""
    data = read_yaml(text, path)
    keys = [str(key).lower() for key in data]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{path}: `{repeated[0]}` is given twice")
    entries = zip(keys, data.values(), strict=True)
    return {key: value for key, value in entries if not key.startswith("x-")}


def odd_space(text: str, file: Path | None) -> str:
    """Text from a web page often has them. It may still be YAML, with other keys than it seems to have."""
    for number, line in enumerate(text.split("\n"), start=1):
        if found := re.search(r"[^\S \t\r]|\u200b", line.partition("#")[0]):
            name = unicodedata.name(found[0], "control character").lower()
            article = "an" if name[0] in "aeiou" else "a"
            return f"{file}: line {number} has {article} {name}, which is no space to YAML; retype it\n"
    return ""


def _describe(fault: ErrorDetails, origins: Mapping[str, str], file: Path | None) -> str:
    path = [str(part) for part in fault["loc"]]
    origin = origins.get(path[0] if path else "") or str(file or "the command line")
    return ": ".join(filter(None, (origin, ".".join(path), message_of(fault))))


def refusal_of(error: ValidationError) -> GatewayError:
    """For settings that came in a request."""
    fault = error.errors()[0]
    key, message = ".".join(map(str, fault["loc"])), message_of(fault)[:300]
    return invalid(f"`{key}`: {message}" if key else message, key or None)


def message_of(fault: ErrorDetails) -> str:
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return _PLAIN_WORDS.get(fault["type"], message)
