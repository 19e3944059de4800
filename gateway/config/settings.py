"""The configuration model. docs/configuration.md describes every key."""

import difflib
import ipaddress
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gateway.config import flags
from gateway.config.units import Count, Duration, Lifetime, RequestRate, Size
from gateway.core.model import Kind, name_key

MIB = 2**20


def _in_folder(path: Path, info: ValidationInfo) -> Path:
    """Relative paths start at the config file's folder."""
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


def _program(path: Path, info: ValidationInfo) -> Path:
    """A bare name that is not in the folder is left to be found on PATH."""
    located = _in_folder(path, info)
    return path if len(path.parts) == 1 and not located.is_file() else located


def _source(source: str, info: ValidationInfo) -> str:
    if source[:3].lower() != "hf:":
        if "://" in source:
            raise ValueError("write a GGUF path or hf:owner/repo[:quant]; a running server goes under `urls`")
        return str(_in_folder(Path(source), info))
    if not re.fullmatch(r"[\w.-]+/[\w.-]+(:[\w./-]+)?", source[3:]):
        raise ValueError("write a Hugging Face model as hf:owner/repo or hf:owner/repo:quant")
    return "hf:" + source[3:]


def _url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a URL like http://gpu-1:8080")
    if parts.username:
        raise ValueError("a URL cannot hold credentials; use `api_key`")
    return url.rstrip("/").removesuffix("/v1")


def _secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key is one word of printable ASCII")
    if re.fullmatch(r"\$\{.*\}|\$[A-Z_]+", text):
        raise ValueError("variables are not expanded; name one with `key_env`")
    return SecretStr(text)


def _not_a_number(value: object) -> object:
    if isinstance(value, int | float):
        raise ValueError("YAML reads this key as a number, which may change it; put it in quotes")
    return value


def _origin(origin: str) -> str:
    if origin != "*" and not re.fullmatch(r"[\w+.-]+://[^/]+/?", origin):
        raise ValueError("write an origin like http://localhost:3000")
    return origin.lower().rstrip("/")


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Located = Annotated[Path, AfterValidator(_in_folder)]
Source = Annotated[str, Field(min_length=1), AfterValidator(_source)]
Url = Annotated[str, AfterValidator(_url)]
Secret = Annotated[SecretStr, BeforeValidator(_not_a_number), AfterValidator(_secret)]
Name = Annotated[str, Field(pattern=r"^[^\s\x00-\x1f]{1,200}$")]
AnyCase = BeforeValidator(_lower)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Keys ignore case, a key with no value is absent, and an unknown key names its neighbour."""
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        cleaned = {}
        for key, value in data.items():
            name = str(key).lower()
            if name not in known:
                near = difflib.get_close_matches(name, known, n=1)
                fix = f"did you mean `{near[0]}`?" if near else f"the keys here are {', '.join(known)}"
                raise ValueError(f"unknown key `{key}`; {fix}")
            if name in cleaned:
                raise ValueError(f"`{name}` is given twice")
            cleaned[name] = value
        return {name: value for name, value in cleaned.items() if value is not None}


class Timeouts(Section):
    stall: Duration = 60
    headers: Duration = 30
    queue: Duration = 120
    load: Duration = 600
    drain: Duration = 120
    client: Duration = 300
    quarantine: Duration = 600


class Limits(Section):
    body: Size = 64 * MIB
    constraint: Size = MIB
    answer: Size = 128 * MIB
    queue: Annotated[int, Field(ge=0)] = 1024
    verdict_cache: Size = 32 * MIB


class KeyLimits(Section):
    concurrent: Count | None = None
    rate: RequestRate | None = None


class Grant(Section):
    models: tuple[Name, ...] | None = None
    limits: KeyLimits = KeyLimits()


class Anonymous(Grant):
    models: tuple[Name, ...]


class ApiKey(Grant):
    name: Name | None = None
    key: Secret | None = None
    key_file: Located | None = None
    key_env: str | None = None
    admin: bool = False

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if [self.key, self.key_file, self.key_env].count(None) != 2:
            raise ValueError("give exactly one of `key`, `key_file` and `key_env`")
        return self


class ModelSettings(Section):
    source: Source | None = None
    urls: tuple[Url, ...] = ()
    api_key: Secret | None = None
    mmproj: Source | None = None
    kind: Annotated[Kind, AnyCase] | None = None
    aliases: tuple[Name, ...] = ()
    context: Count | None = None
    slots: Annotated[int, Field(gt=0, le=4096)] | None = None
    replicas: Annotated[int, Field(gt=0, le=64)] = 1
    shared_kv: bool | None = None
    preload: bool = False
    keep_alive: Lifetime | None = None
    overflow: Annotated[Literal["refuse", "truncate"], AnyCase] = "refuse"
    checked: bool = Field(default=True, alias="validate")
    args: tuple[str, ...] = ()

    @property
    def lifetime(self) -> float:
        """Seconds that the model stays loaded once it is idle."""
        if self.keep_alive is not None:
            return self.keep_alive
        return math.inf if self.preload or self.urls else 300

    @field_validator("args")
    @classmethod
    def _not_ours(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        for arg in args:
            if re.match(r"--?[a-z][\w-]* ", arg):
                raise ValueError(f"write `{arg}` as two items of the list")
            if key := flags.OWNED.get(flags.name_of(arg)):
                raise ValueError(f"the gateway sets {flags.name_of(arg)} itself; use the key `{key}`")
        return args

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if bool(self.source) == bool(self.urls):
            raise ValueError("give either `source` (a GGUF path or hf:owner/repo) or `urls`")
        other = {"mmproj", "replicas", "args"} if self.urls else {"api_key", "shared_kv"}
        if misplaced := sorted(other & self.model_fields_set):
            raise ValueError(f"`{misplaced[0]}` has no effect with `{'urls' if self.urls else 'source'}`")
        return self


class Kubernetes(Section):
    service: str
    namespace: str | None = None
    port: str = "http"


Opening = Annotated[Literal["metrics", "media_urls", "lora", "slots", "props"], AnyCase]


class Settings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"

    llama_server: Annotated[Path, AfterValidator(_program)] | None = None
    llama_build: Count = 9222
    models: dict[Name, ModelSettings] = {}
    models_dir: Located | None = None
    max_loaded: Count | None = None
    memory: dict[str, Size] = {}
    allow_pull: tuple[str, ...] = ()

    api_keys: tuple[ApiKey, ...] = ()
    api_keys_file: Located | None = None
    anonymous: Anonymous | None = None
    allow_keyless: bool = False
    allowed_hosts: tuple[Annotated[str, AnyCase], ...] = ()
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    open: tuple[Opening, ...] = ()

    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    nodes: tuple[Url, ...] = ()
    kubernetes: Kubernetes | None = None
    cluster_secret: Secret | None = None

    # Where llama-server runs, so that relative paths in `args` start at the config file too.
    _folder: Path = Path()

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def is_front(self) -> bool:
        return bool(self.nodes or self.kubernetes)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def watched_paths(self) -> list[Path]:
        """What a reload would read, besides the config file."""
        return list(
            filter(None, (self.api_keys_file, self.models_dir, *(key.key_file for key in self.api_keys)))
        )

    @property
    def missing_files(self) -> dict[str, Path]:
        """Files that are named and not there, by key."""
        paths = {
            f"models.{name}.{key}": Path(source)
            for name, model in self.models.items()
            for key, source in (("source", model.source), ("mmproj", model.mmproj))
            if source and not source.startswith("hf:")
        }
        if self.llama_server and self.llama_server.is_absolute():
            paths["llama_server"] = self.llama_server
        return {key: path for key, path in paths.items() if not path.is_file()}

    def model_named(self, label: str) -> str | None:
        key = name_key(label)
        return next(
            (name for name, m in self.models.items() if key in map(name_key, (name, *m.aliases))), None
        )

    @field_validator("models", mode="before")
    @classmethod
    def _names_are_text(cls, models: Any) -> Any:
        for name, model in models.items() if isinstance(models, dict) else ():
            if not isinstance(name, str):
                raise ValueError(f"YAML does not read the name {name} as text; put it in quotes")
            if isinstance(model, str):
                raise ValueError(f"write `source: {model}` under `{name}`")
        return models

    @field_validator("api_keys", mode="before")
    @classmethod
    def _bare_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, list):
            return keys
        return [key if isinstance(key, dict) else {"key": key} for key in keys]

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._folder = _in_folder(Path(), info)
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for label in (name, *model.aliases):
                if owners.setdefault(name_key(label), name) != name:
                    other = owners[name_key(label)]
                    raise ValueError(f"`{label}` names both `{other}` and `{name}`; names ignore case")
        preloaded = sum(bool(model.preload and model.source) for model in self.models.values())
        if preloaded > (self.max_loaded or preloaded):
            raise ValueError(f"{preloaded} models have `preload`, but `max_loaded` is {self.max_loaded}")
        if self.is_front and (self.models or self.models_dir):
            raise ValueError("a front (`nodes` or `kubernetes`) runs no models; configure them on the nodes")
        if self.nodes and self.kubernetes:
            raise ValueError("give either `nodes` or `kubernetes`")
        return self
