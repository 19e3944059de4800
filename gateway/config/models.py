"""The settings of a model. The comment on each is its entry in docs/reference/configuration.md."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gateway.config import flags
from gateway.config.fields import (
    AnyCase,
    BuildName,
    Name,
    Program,
    Secret,
    Section,
    Source,
    Url,
)
from gateway.config.presets import Preset
from gateway.config.units import Count, Duration, Lifetime
from gateway.core.model import Kind, name_key

_OF_A_VARIANT = {"base", "aliases", "defaults", "overrides", "fallback", "spill_after"}
_OF_A_PROCESS = {"mmproj", "replicas", "args", "speculate", "llama_server", "llama_build", "env"}
_OF_A_SERVER = {"api", "remote_model", "api_key", "api_key_env"}
_OF_ONE_MODEL = {"source", "urls", "base", "aliases", "mmproj", "kind", *_OF_A_SERVER}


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

    _own: "ModelSettings | None" = None

    @property
    def own(self) -> "ModelSettings":
        """As it was before `model_defaults`."""
        return self._own or self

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
        keys, own = self.model_fields_set.copy(), model.own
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
                model._own = own
        return model

    @model_validator(mode="after")
    def _local_or_remote(self) -> Self:
        if misplaced := sorted(self.model_fields_set & _OF_ONE_MODEL):
            raise ValueError(f"`{misplaced[0]}` belongs to one model; set it under `models`")
        given = {key: getattr(self, key) for key in self.model_fields_set}
        ModelSettings.model_validate(ModelSettings(source="any", fallback=("any",)).model_copy(update=given))
        return self
