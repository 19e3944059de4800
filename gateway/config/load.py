"""Reads the settings: flags win over the environment, which wins over the file."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from gateway.config.settings import ApiKey, Settings
from gateway.core.model import name_key
from gateway.core.types import Json

STARTER = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ENV_PREFIX = "LLAMA_GATEWAY_"
ENV_KEYS = ("host", "port", "log_level", "llama_server", "allow_keyless", "cluster_secret", "api_keys")
_PLAIN_WORDS = {
    "tuple_type": "write a list, like [a, b]",
    "dict_type": "write `key: value` entries here",
    "model_type": "write `key: value` entries here",
    "int_parsing": "write a whole number, like 4096",
    "missing": "this key is required",
    "string_pattern_mismatch": "a name is 1 to 200 characters with no spaces",
}


class ConfigError(Exception):
    """One line for each fault, naming file, key and fix."""


@dataclass(frozen=True)
class Sources:
    """Everything that settings are made from, kept so that a reload can read it again."""

    file: Path | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    flags: Json = field(default_factory=dict)
    models: tuple[str, ...] = ()

    def load(self) -> Settings:
        data = _read_yaml(self.file) if self.file else {}
        origins = {}
        for key in ENV_KEYS:
            if value := self.environ.get(ENV_PREFIX + key.upper()):
                data[key] = value.replace(",", " ").split() if key == "api_keys" else value
                origins[key] = ENV_PREFIX + key.upper()
        data |= self.flags
        origins |= dict.fromkeys(self.flags, "the command line")
        try:
            folder = self.file.absolute().parent if self.file else Path.cwd()
            settings = Settings.model_validate(self._with_models(data), context={"folder": folder})
            return self._with_keys(_with_models_dir(settings))
        except ValidationError as error:
            lines = [_describe(fault, origins, self.file) for fault in error.errors()]
            raise ConfigError("\n".join(lines)) from None
        except ValueError as error:
            raise ConfigError(f"{self.file}: {error}") from None

    def named(self, settings: Settings) -> list[str]:
        """The names of the models that were given on the command line."""
        return [settings.model_named(given) or default_name(given) for given in self.models]

    def _with_models(self, data: Json) -> Json:
        """Adds the models named on the command line, or the starter when nothing else is given."""
        models = data.get("models") or {}
        if not isinstance(models, dict):
            return data
        for given in self.models or (() if self.file else (STARTER,)):
            if configured := _configured(models, given):
                configured["preload"] = True
            elif given.lower().startswith("hf:"):
                models[default_name(given)] = {"source": given, "preload": True}
            elif (file := Path(given).expanduser().absolute()).is_file():
                models[default_name(given)] = {"source": str(file), "preload": True}
            else:
                raise ConfigError(f"{given}: a model is a GGUF file, hf:owner/repo, or a name in the config")
        return data | {"models": models} if models else data

    def _with_keys(self, settings: Settings) -> Settings:
        """Gives every key its secret and a name."""
        keys = list(settings.api_keys)
        if settings.api_keys_file:
            keys += _read_keys(settings.api_keys_file)
            if not keys:
                raise ValueError(
                    f"api_keys_file: {settings.api_keys_file} holds no key, and there is no other"
                )
        resolved = [
            key.model_copy(update={"key": self._secret_of(key), "name": key.name or f"key-{number}"})
            for number, key in enumerate(keys, start=1)
        ]
        if len({key.key for key in resolved}) < len(resolved):
            raise ValueError("api_keys: one key is listed twice")
        if len({key.name for key in resolved} | {"anonymous"}) <= len(resolved):
            raise ValueError("api_keys: each key needs a name of its own, and `anonymous` is taken")
        return settings.model_copy(update={"api_keys": tuple(resolved)})

    def _secret_of(self, key: ApiKey) -> SecretStr | None:
        if key.key_env and not self.environ.get(key.key_env):
            raise ValueError(f"api_keys: the environment variable {key.key_env} is not set")
        if key.key_env:
            return ApiKey(key=SecretStr(self.environ[key.key_env])).key
        return ApiKey(key=SecretStr(read_text(key.key_file))).key if key.key_file else key.key


def check_exposure(settings: Settings) -> None:
    """What must hold before the gateway listens."""
    if settings.is_front and not settings.cluster_secret:
        raise ConfigError(
            f"cluster_secret: a front needs its nodes' secret; set it here or in {ENV_PREFIX}CLUSTER_SECRET"
        )
    guarded = settings.api_keys or settings.anonymous or (settings.cluster_secret and not settings.is_front)
    if not (settings.on_loopback or guarded or settings.allow_keyless):
        raise ConfigError(
            f"host: {settings.host} lets anyone on the network in; set `api_keys`, or pass --allow-keyless "
            "(`allow_keyless: true`) if that is what you want"
        )


def _configured(models: Json, label: str) -> Json | None:
    for name, model in models.items():
        aliases = model.get("aliases") if isinstance(model, dict) else None
        labels = [name, *(aliases if isinstance(aliases, list) else ())]
        if isinstance(model, dict) and name_key(label) in (name_key(str(each)) for each in labels):
            return model
    return None


def default_name(source: str) -> str:
    """The name of a model that was given only by its source."""
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", source.rpartition("/")[2], flags=re.IGNORECASE)
    return re.sub(r"\s+", "-", name)


def _read_keys(file: Path) -> list[ApiKey]:
    keys = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        try:
            if secret := re.sub(r"(^|\s)#.*", "", line).strip():
                keys.append(ApiKey(key=SecretStr(secret)))
        except ValidationError as error:
            raise ConfigError(
                f"{file}:{number}: {error.errors()[0]['msg'].removeprefix('Value error, ')}"
            ) from None
    return keys


def _with_models_dir(settings: Settings) -> Settings:
    if settings.models_dir is None:
        return settings
    if not settings.models_dir.is_dir():
        raise ValueError(f"models_dir: {settings.models_dir} is not a folder")
    models = dict(settings.models)
    taken = {name_key(label) for name, model in models.items() for label in (name, *model.aliases)}
    for path in sorted(settings.models_dir.iterdir()):
        name = default_name(str(path))
        # Projectors and the later shards of a split model are not models of their own.
        part = re.search(r"^\.|mmproj|-(?!00001)\d{5}-of-\d{5}", path.stem, flags=re.IGNORECASE)
        if path.suffix.lower() == ".gguf" and not part and name_key(name) not in taken:
            models |= Settings.model_validate({"models": {name: {"source": str(path)}}}).models
            taken.add(name_key(name))
    return settings.model_copy(update={"models": models})


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where YAML would drop the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _read_yaml(path: Path) -> Json:
    try:
        data = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        # The line itself is left out: it may hold a key.
        where = f"{path}:{error.problem_mark.line + 1}" if error.problem_mark else str(path)
        fix = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{where}: {error.problem}{fix}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: not YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path}: expected `key: value` entries, such as `models:`")
    keys = [str(key).lower() for key in data or ()]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{path}: `{repeated[0]}` is given twice")
    return dict(zip(keys, (data or {}).values(), strict=True))


def _describe(fault: ErrorDetails, origins: Mapping[str, str], file: Path | None) -> str:
    path = [str(part) for part in fault["loc"]]
    origin = origins.get(path[0] if path else "") or str(file or "the command line")
    message = _PLAIN_WORDS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return ": ".join(filter(None, (origin, ".".join(path), message)))
