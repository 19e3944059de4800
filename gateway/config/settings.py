"""The top level of the settings. The comment on each key is its entry in docs/reference/configuration.md."""

import graphlib
import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from gateway.config import flags
from gateway.config.fields import (
    AnyCase,
    BuildName,
    Located,
    Name,
    Origin,
    Program,
    Secret,
    Section,
    State,
    Url,
    folder_of,
    scheme_of,
)
from gateway.config.keys import Anonymous, ApiKey
from gateway.config.models import ModelDefaults, ModelSettings
from gateway.config.units import Count, Duration, Size
from gateway.core.model import EngineChoice, name_key
from gateway.core.names import Names

MIB = 2**20


class Timeouts(Section):
    stall: Duration = 60  # With no progress for this long, a backend is killed. A slow one gets longer.
    headers: Duration = 30  # After this long, a waiting stream gets its headers, and then pings.
    queue: Duration = 120  # The longest wait for a slot or for room. The time of a load does not count.
    load: Duration = 600  # The longest that llama-server may take to load.
    drain: Duration = 120  # After SIGTERM, how long requests may take to finish.
    client: Duration = 300  # A client that stops sending or reading for this long is dropped.
    quarantine: Duration = 600  # How long a request that took backends down is refused.


class Limits(Section):
    body: Size = 64 * MIB  # A request's body, after decompression.
    bodies: Size = 128 * MIB  # All bodies in flight. A larger one is served alone.
    constraint: Size = MIB  # A grammar, a schema, or all tools' schemas together.
    answer: Size = 128 * MIB  # The events of one answer, which are held at about a twentieth of that.
    queue: Annotated[int, Field(ge=0)] = 1024  # Requests that may wait for one model.
    verdict_cache: Size = 32 * MIB  # Remembered verdicts on constraints. Needs a restart.


class PromptCacheSettings(Section):
    size: Size | None = None  # The most that the files take. Without it, nothing goes to a disk.
    dir: Located | None = None  # By default `prompts` in the model cache. Use a local SSD.
    max_age: Duration = 7 * 86400  # A state is removed this long after it was written, even if it is used.
    max_wait: Duration = 5  # How long saving may delay a swap, a reload or a shutdown.
    share: bool = False  # Lets keys reuse each other's prompts. Needs no `size`; set it on fronts too.

    @model_validator(mode="after")
    def _sized(self) -> Self:
        if not self.size and self.model_fields_set != {"share"}:
            raise ValueError("give a `size`; only `share` can be set without one")
        return self


class Tls(Section):
    cert: Located | None = None  # The certificate and its chain, as PEM. With it, only HTTPS is served.
    key: Located | None = None  # Its private key, without a passphrase.
    ca: Located | None = None  # On a front: who signs the nodes' certificates; by default the system's CAs.

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("give both `cert` and `key`; they may name the same file")
        return self


class ResponsesSettings(Section):
    store: Literal["memory", "state"] = "memory"  # In `state` they outlive a restart, and fronts share them.
    size: Size = 128 * 2**20  # For all keys. The key that has most loses its least recently used.
    max_age: Duration = 30 * 86400  # A response is removed this long after a request last built on it.


class Kubernetes(Section):
    service: str  # The Service whose EndpointSlices list the nodes.
    namespace: str | None = None  # Where that Service is; by default the front's own.
    port: str = "http"  # The name of its port, or the number that the pods listen on.
    tls_name: str | None = None  # Calls the nodes by HTTPS, and expects this name in their certificates.


Opening = Annotated[Literal["metrics", "media_urls", "lora", "slots", "props"], AnyCase]

KeyStoreState = Literal["unused", "used", "unreadable"]  # of the keys that were made by command or API


class Settings(Section):
    host: str = "127.0.0.1"  # Where to listen. Beyond loopback it needs keys, or `allow_keyless`.
    port: Annotated[int, Field(ge=0, le=65535)] = 8080  # 0 picks a free one.
    tls: Tls = Tls()  # See HTTPS.
    # `debug`, `info`, `warning` or `error`.
    log_level: Annotated[Literal["debug", "info", "warning", "error"], AnyCase] = "info"

    llama_server: Program | None = None  # Your own llama-server: a path, or a name on PATH.
    llama_build: BuildName | None = None  # A tag of llama.cpp, `latest`, or a conda-forge build's number.
    models: dict[Name, ModelSettings] = Field(default_factory=dict)  # The models, by name.
    models_dir: Located | None = None  # Offers each GGUF in this folder.
    # A model's keys, for each model that does not set them.
    model_defaults: ModelDefaults = Field(default_factory=ModelDefaults)
    max_loaded: Count | None = None  # Models that may be loaded at once; by default, what memory allows.
    memory: dict[str, Size] = Field(default_factory=dict)  # Caps by device: `{CUDA0: 20GiB, CPU: 32GiB}`.
    allow_pull: tuple[str, ...] = ()  # What an admin may download, such as `[bartowski/*, "ollama:qwen3*"]`.
    prompt_cache: PromptCacheSettings | None = None  # Room on disk for conversations: a size, or an entry.

    api_keys: tuple[ApiKey, ...] = ()  # Keys: plain secrets, or entries.
    api_keys_file: Located | None = None  # A file of more keys, one a line.
    anonymous: Anonymous | None = None  # The `models`, `limits` and `priority` of a caller with no key.
    allow_keyless: bool = False  # Listen beyond loopback with no keys, or open up once they are gone.
    allowed_hosts: tuple[Annotated[str, AnyCase], ...] = ()  # More host names for callers with no key.
    cors_origins: tuple[Origin, ...] = ()  # Web origins that may call the gateway, or `"*"`.
    open: tuple[Opening, ...] = ()  # What to open of the things that are closed by default.
    state: State | None = None  # For usage, made keys and added models: a folder, a `redis://` URL or `off`.
    responses: ResponsesSettings = ResponsesSettings()  # How Responses and Messages threads are stored.

    timeouts: Timeouts = Timeouts()  # See the timeouts.
    limits: Limits = Limits()  # See the limits.

    nodes: tuple[Url, ...] = ()  # Makes this a front over these nodes' URLs.
    kubernetes: Kubernetes | None = None  # Makes this a front over the nodes behind a Service.
    cluster_secret: Secret | None = None  # What a front sends to its nodes, and what they then demand.

    # Where llama-server runs, so that relative paths in `args` start at the config file too.
    _folder: Path = Path()
    _searched: tuple[Path, ...] = ()  # `models_dir` and the folders in it
    _file: Path | None = None
    _text: str = ""  # of the config file
    _key_store: KeyStoreState = "unused"

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def text(self) -> str:
        return self._text

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def is_front(self) -> bool:
        return bool(self.nodes or self.kubernetes)

    @property
    def shares_prompts(self) -> bool:
        return bool(self.prompt_cache and self.prompt_cache.share)

    @property
    def key_of_fronts(self) -> SecretStr | None:
        """What lets a front in. A front only sends the secret, and does not take it."""
        return None if self.is_front else self.cluster_secret

    @property
    def is_guarded(self) -> bool:
        """Whether it says who may do what. Otherwise every caller is an admin."""
        return bool(self.api_keys or self.anonymous or self.key_of_fronts or self._key_store != "unused")

    @property
    def keys_unreadable(self) -> bool:
        return self._key_store == "unreadable"

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def watched_paths(self) -> list[Path]:
        """What a reload would read, besides the config file."""
        files = (self.api_keys_file, *(key.key_file for key in self.api_keys))
        return [*filter(None, files), *self._searched]

    @property
    def missing_files(self) -> dict[str, Path]:
        """Files that are named and not there, by key."""
        paths = {
            f"models.{name}.{key}": Path(source)
            for name, model in self.models.items()
            for key, source in (("source", model.source), ("mmproj", model.mmproj))
            if source and not scheme_of(source)
        }
        for name, model in self.models.items():
            for flag, file in flags.files(model.args):
                paths[f"models.{name}.args: {flag} {file}"] = self.folder / file
        servers = {f"models.{name}.llama_server": model.llama_server for name, model in self.models.items()}
        servers["llama_server"] = self.llama_server
        paths |= {key: server for key, server in servers.items() if server and server.is_absolute()}
        # Path.is_file raises where a folder may not be entered.
        return {key: path for key, path in paths.items() if not os.path.isfile(path)}  # noqa: PTH113

    @property
    def names(self) -> Names:
        return Names({name: model.aliases for name, model in self.models.items()})

    def having_searched(self, folders: Sequence[Path]) -> Self:
        copy = self.model_copy()
        copy._searched = tuple(folders)
        return copy

    def with_stored_keys(self, keys: Sequence[ApiKey], store: KeyStoreState) -> Self:
        copy = self.model_copy(update={"api_keys": (*self.api_keys, *keys)})
        copy._key_store = store
        return copy

    def without_variants(self) -> Self:
        return self.model_copy(update={"models": {name: m for name, m in self.models.items() if not m.base}})

    def base_of(self, name: str) -> str:
        """The model that has the processes."""
        base = self.models[name].base
        return (base and self.names.exact(base)) or name

    @property
    def usual_engine(self) -> EngineChoice:
        return self.llama_server or self.llama_build

    def engine_of(self, model: ModelSettings) -> EngineChoice:
        return model.llama_server or model.llama_build or self.usual_engine

    def with_models(self, models: dict[str, ModelSettings]) -> Self:
        """A copy with these models too. Raises ValueError if they do not go with the rest."""
        models = {name: self.with_defaults(name, model) for name, model in models.items()}
        return self.model_copy(update={"models": self.models | models})._consistent() if models else self

    def with_defaults(self, name: str, model: ModelSettings) -> ModelSettings:
        """The model, with `model_defaults` where it is silent."""
        return self.model_defaults.applied(model, (name, *model.aliases))

    @field_validator("models", mode="before")
    @classmethod
    def _names_are_text(cls, models: Any) -> Any:
        for name, model in models.items() if isinstance(models, dict) else ():
            if not isinstance(name, str):
                raise ValueError(f"YAML does not read the name {name} as text; put it in quotes")
            if isinstance(model, str):
                raise ValueError(f"write `source: {model}` under `{name}`")
        return models

    @field_validator("prompt_cache", mode="before")
    @classmethod
    def _bare_size(cls, given: Any) -> Any:
        if given is False:
            return None
        return given if isinstance(given, dict | PromptCacheSettings) else {"size": given}

    @field_validator("api_keys", mode="before")
    @classmethod
    def _bare_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, list):
            return keys
        return [key if isinstance(key, dict) else {"key": key} for key in keys]

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        context = info.context or {}
        self._folder, self._file, self._text = folder_of(info), context.get("file"), context.get("text", "")
        self.models.update({name: self.with_defaults(name, model) for name, model in self.models.items()})
        return self._consistent()

    def _consistent(self) -> Self:
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for label in (name, *model.aliases):
                if owners.setdefault(name_key(label), name) != name:
                    other = owners[name_key(label)]
                    raise ValueError(f"`{label}` names both `{other}` and `{name}`; names ignore case")
        self._check_references()
        preloaded = sum(bool(model.loads_at_start and model.source) for model in self.models.values())
        if preloaded > (self.max_loaded or preloaded):
            raise ValueError(
                f"{preloaded} models have `preload` or `pinned`, but `max_loaded` is {self.max_loaded}"
            )
        if self.is_front and (self.models or self.models_dir):
            raise ValueError("a front (`nodes` or `kubernetes`) runs no models; configure them on the nodes")
        if self.responses.store == "state" and self.state == "off":
            raise ValueError("`responses.store` is `state`, but `state` is off")
        if self.is_front and self.prompt_cache and self.prompt_cache.size:
            raise ValueError("a front keeps no `prompt_cache`; set it on the nodes")
        if self.nodes and self.kubernetes:
            raise ValueError("give either `nodes` or `kubernetes`")
        return self

    def _check_references(self) -> None:
        names, graph = self.names, {}
        for name, model in self.models.items():
            base = model.base and names.exact(model.base)
            if model.base and (not base or self.models[base].base):
                raise ValueError(
                    f"models.{name}.base: `{model.base}` is no model with a `source` or `urls` here"
                )
            # In a cluster, another node may have it.
            unknown = [each for each in model.fallback if not names.exact(each)]
            if unknown and not self.cluster_secret:
                raise ValueError(f"models.{name}.fallback: there is no model `{unknown[0]}`")
            graph[name] = [names.exact(each) or each for each in model.fallback]
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"`fallback` goes in a circle: {' -> '.join(reversed(error.args[1]))}") from None
