"""The configuration model. The comment on each key is its entry in docs/reference/configuration.md."""

import graphlib
import hashlib
import ipaddress
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from gateway.config import flags
from gateway.config.fields import (
    AnyCase,
    BuildName,
    Expiry,
    Located,
    Name,
    Origin,
    Program,
    Secret,
    Section,
    Source,
    State,
    Url,
    folder_of,
    scheme_of,
)
from gateway.config.presets import Preset
from gateway.config.units import Count, Duration, Lifetime, RequestRate, Size, TokenBudget
from gateway.core.model import EngineChoice, Kind, name_key
from gateway.core.names import Names

MIB = 2**20
_OF_A_VARIANT = {"base", "aliases", "defaults", "overrides", "fallback", "spill_after"}
_OF_A_PROCESS = {"mmproj", "replicas", "args", "speculate", "llama_server", "llama_build", "env"}
_OF_A_SERVER = {"api", "remote_model", "api_key", "api_key_env"}
_OF_ONE_MODEL = {"source", "urls", "base", "aliases", "mmproj", "kind", *_OF_A_SERVER}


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


class KeyLimits(Section):
    concurrent: Count | None = None  # Requests in flight, queued ones included.
    rate: RequestRate | None = None  # Such as `10/s` or `120/m`. The whole number may come at once.
    tokens: TokenBudget | None = None  # A budget, such as `2000000/day` or `50M/month`.


class Grant(Section):
    models: tuple[Name, ...] | None = None  # What it may use and see, by name or pattern; by default all.
    limits: KeyLimits = KeyLimits()  # See the limits of a key.
    priority: Annotated[Literal["low", "normal", "high"], AnyCase] = "normal"  # `low`, `normal` or `high`.

    @model_validator(mode="before")
    @classmethod
    def _says_which(cls, data: Any) -> Any:
        """A list whose items are all commented out must not grant everything."""
        for key, value in data.items() if isinstance(data, dict) else ():
            if str(key).lower() == "models" and value is None:
                raise ValueError('`models` has no value; write `[]` for none, or `["*"]` for all')
        return data


class Anonymous(Grant):
    models: tuple[Name, ...]


class ApiKey(Grant):
    name: Name | None = None  # What logs, metrics and usage call it; by default `key-1`, `key-2` and so on.
    key: Secret | None = None  # The secret.
    key_file: Located | None = None  # In place of `key`: a file that holds it.
    key_env: str | None = None  # In place of `key`: a variable that holds it.
    admin: bool = False  # May use `/admin/*` and Ollama's `keep_alive`, change models, and see everything.
    expires: Expiry | None = None  # Its last day, like `2030-01-31`, or a time. UTC unless it has a zone.

    _fingerprint: str = ""  # of a key that was given no name, and is named by its position
    _unended: Path | None = None  # the file that it ends, if that may have been cut short

    @property
    def identity(self) -> str:
        """What its usage is kept under. It never passes to another key."""
        return self._fingerprint or self.name or ""

    @property
    def expired(self) -> bool:
        return bool(self.expires and self.expires < datetime.now(UTC))

    @property
    def unended(self) -> Path | None:
        return self._unended

    def completed(self, secret: SecretStr, position: int, unended: Path | None) -> Self:
        key = self.model_copy(update={"key": secret, "name": self.name or f"key-{position}"})
        key._unended = unended
        if not self.name:
            key._fingerprint = f"key-{hashlib.sha256(secret.get_secret_value().encode()).hexdigest()[:12]}"
        return key

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if [self.key, self.key_file, self.key_env].count(None) != 2:
            raise ValueError("give exactly one of `key`, `key_file` and `key_env`")
        return self


class ModelSettings(Section):
    source: Source | None = None  # A GGUF path, `hf:owner/repo[:quant]` or `ollama:NAME`.
    # What the servers under `urls` speak: `llama.cpp`, or `openai` for any server of OpenAI's API.
    api: Annotated[Literal["llama.cpp", "openai"], AnyCase] = "llama.cpp"
    urls: tuple[Url, ...] = ()  # In place of `source`: servers that run already.
    remote_model: Name | None = None  # With `api: openai`, the model's name there; by default this one's.
    api_key: Secret | None = None  # The key that those servers demand.
    api_key_env: str | None = None  # In place of `api_key`: a variable that holds it.
    mmproj: Source | None = None  # A vision projector, written like `source`.
    kind: Annotated[Kind, AnyCase] | None = None  # `chat`, `embedding` or `rerank`; by default the GGUF's.
    aliases: tuple[Name, ...] = ()  # More names, or patterns such as `claude-*`.
    context: Count | None = None  # Tokens that one request may use; by default, what fits.
    # Requests at once in a replica; by default 4, or 64 with `api: openai`.
    slots: Annotated[int, Field(gt=0, le=4096)] | None = None
    replicas: Annotated[int, Field(gt=0, le=64)] = 1  # Processes. As many start as fit.
    shared_kv: bool | None = None  # Whether the slots share one KV cache; by default, if no `context` is set.
    preload: bool = False  # Load at start, and stay. `/ready` waits for it.
    pinned: bool = False  # Load at start, and never evict.
    keep_alive: Lifetime | None = None  # Idle time before it unloads: `5m`, or for ever (-1) with `urls`.
    # `truncate` shortens a chat that is too long.
    overflow: Annotated[Literal["refuse", "truncate"], AnyCase] = "refuse"
    checked: bool = Field(default=True, alias="validate")  # `false` skips all checks: for trusted callers.
    args: tuple[str, ...] = ()  # Flags for llama-server.
    base: Name | None = None  # In place of `source`: the model whose processes this variant uses.
    defaults: Preset = Field(default_factory=dict)  # Parameters for a request that does not set them.
    overrides: Preset = Field(default_factory=dict)  # Parameters that hold whatever a request says.
    fallback: tuple[Name, ...] = ()  # The models to try when this one cannot take a request.
    spill_after: Duration | None = None  # A request that has queued this long goes to a `fallback` with room.
    repair: bool = True  # `false` leaves what the model wrote as it is.
    speculate: bool | None = None  # Turns speculation off or on; by default it is on where it pays.
    llama_server: Program | None = None  # As at the top level, for this model alone.
    llama_build: BuildName | None = None  # Likewise.
    # Variables for its processes: `CUDA_VISIBLE_DEVICES`, say.
    env: dict[str, str] = Field(default_factory=dict)

    @property
    def loads_at_start(self) -> bool:
        return self.preload or self.pinned

    @property
    def lifetime(self) -> float:
        """Seconds that the model stays loaded once it is idle."""
        if self.keep_alive is not None:
            return self.keep_alive
        return math.inf if self.loads_at_start or self.urls else 300

    @field_validator("urls", mode="wrap")
    @classmethod
    def _base_urls(cls, given: Any, check: Callable[[Any], tuple[str, ...]], info: ValidationInfo) -> Any:
        """With `api: openai`, a URL is what an SDK takes as `base_url`, and not every one ends in /v1."""
        urls = check(given)
        if info.data.get("api") != "openai":
            return urls
        if any("?" in url for url in urls):
            raise ValueError("a URL cannot hold a query; a key goes in `api_key`")
        bases = (url.rstrip("/").removesuffix("/chat/completions") for url in given)
        return tuple(url if urlsplit(url).path else f"{url}/v1" for url in bases)

    @field_validator("args")
    @classmethod
    def _not_ours(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        for arg in args:
            if re.match(r"--?[a-z][\w-]* ", arg):
                raise ValueError(f"write `{arg}` as two items of the list")
            if key := flags.OWNED.get(flags.name_of(arg)):
                raise ValueError(f"the gateway sets {flags.name_of(arg)} itself; use the key `{key}`")
            if flags.name_of(arg) == "--no-slots":
                raise ValueError(
                    "leave out --no-slots: it hides a hang, and /slots is closed to clients by default"
                )
        return args

    @field_validator("env", mode="before")
    @classmethod
    def _variables(cls, env: Any) -> Any:
        for name, value in env.items() if isinstance(env, dict) else ():
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII) or "\0" in str(value):
                raise ValueError(f"`{name}` cannot be set as a variable")
            if name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY")):
                raise ValueError(f"the gateway cannot plan for {name}; put its flag in `args`")
            if value is None or isinstance(value, bool):
                raise ValueError(f"YAML does not read the value of {name} as text; put it in quotes")
        return env

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if self.spill_after is not None and not self.fallback:
            raise ValueError("`spill_after` needs a `fallback` to spill to")
        if self.base:
            if misplaced := sorted(self.model_fields_set - _OF_A_VARIANT):
                key = type(self).model_fields[misplaced[0]].alias or misplaced[0]
                raise ValueError(
                    f"a variant shares the processes of its `base`; set `{key}` on `{self.base}`"
                )
            return self
        if bool(self.source) == bool(self.urls):
            raise ValueError("give either `source` (a GGUF path or hf:owner/repo) or `urls`")
        other = _OF_A_PROCESS if self.urls else _OF_A_SERVER
        if misplaced := sorted(other & self.model_fields_set):
            raise ValueError(f"`{misplaced[0]}` has no effect with `{'urls' if self.urls else 'source'}`")
        if self.remote_model and self.api != "openai":
            raise ValueError("`remote_model` needs `api: openai`")
        if self.api == "openai" and (self.shared_kv or self.overflow == "truncate"):
            raise ValueError("`shared_kv` and `overflow: truncate` need llama.cpp, and not `api: openai`")
        if self.api_key and self.api_key_env:
            raise ValueError("give either `api_key` or `api_key_env`")
        if self.pinned and self.lifetime != math.inf:
            raise ValueError("a `pinned` model stays for ever; leave out `keep_alive`")
        if self.shared_kv is not None and flags.has(
            self.args, flags.SEPARATE_KV if self.shared_kv else flags.SHARED_KV
        ):
            raise ValueError("`shared_kv` and a flag in `args` contradict each other; leave out the flag")
        return self


class ModelDefaults(ModelSettings):
    """The keys of a model, for each model that does not set them."""

    def applied(self, model: ModelSettings, names: Sequence[str]) -> ModelSettings:
        """A key is left out where the model could not have set it. A variant inherits from its `base`."""
        keys = self.model_fields_set.copy()
        if model.loads_at_start or model.urls:  # they say how long they stay
            keys.discard("keep_alive")
        if model.llama_build:
            keys.discard("llama_server")
        if not set(map(name_key, names)).isdisjoint(map(name_key, self.fallback)):
            keys.discard("fallback")
        for key in sorted(keys & {"fallback", "spill_after"} if model.base else keys):
            value = getattr(self, key)
            if isinstance(value, dict):
                value = value | getattr(model, key)
            elif key in model.model_fields_set:
                continue
            with suppress(ValueError):
                model = ModelSettings.model_validate(model.model_copy(update={key: value}))
        return model

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if misplaced := sorted(self.model_fields_set & _OF_ONE_MODEL):
            raise ValueError(f"`{misplaced[0]}` belongs to one model; set it under `models`")
        given = {key: getattr(self, key) for key in self.model_fields_set}
        ModelSettings.model_validate(ModelSettings(source="any", fallback=("any",)).model_copy(update=given))
        return self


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
    _text: str = ""  # of the config file
    _key_store: KeyStoreState = "unused"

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
        self._folder, self._text = folder_of(info), (info.context or {}).get("text", "")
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
