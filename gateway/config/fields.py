"""The kinds of value in a configuration: paths, sources, URLs, secrets, names, and a section of keys."""

import difflib
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    model_validator,
)

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}"
OLLAMA_NAME = rf"(?:(?:({_PART}(?::[0-9]{{1,5}})?)/)?({_PART})/)?({_PART})(?::({_PART}))?"
DIGEST = r"sha256:[0-9a-f]{64}"
# The sources of models that are no path: what may follow the colon, and the advice if something else does.
SCHEMES = {
    "hf": (
        r"[\w.-]+/[\w.-]+(:[\w.+/ -]+)?",
        "write a Hugging Face model as hf:owner/repo or hf:owner/repo:quant",
    ),
    "ollama": (OLLAMA_NAME, "write a model of Ollama's as `ollama list` shows it, like ollama:qwen3:8b"),
    "sha256": (DIGEST.partition(":")[2], "write an upload as sha256: and 64 hex digits in lower case"),
}


def folder_of(info: ValidationInfo) -> Path:
    """Relative paths start at the config file's folder."""
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder


def in_folder(path: Path, folder: Path) -> Path:
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"there is no such home folder as {path.parts[0]}; write the whole path") from None


def _located(path: Path, info: ValidationInfo) -> Path:
    return in_folder(path, folder_of(info))


def _program(path: Path, info: ValidationInfo) -> Path:
    """A bare name that is not in the folder is left to be found on PATH."""
    located = _located(path, info)
    return path if len(path.parts) == 1 and not located.is_file() else located


def scheme_of(source: str) -> str | None:
    """None for a path."""
    scheme, colon, _ = source.lower().partition(":")
    return scheme if colon and scheme in SCHEMES else None


def _source(source: str, info: ValidationInfo) -> str:
    if not (scheme := scheme_of(source)):
        if "://" in source:
            raise ValueError("write a GGUF path or hf:owner/repo[:quant]; a running server goes under `urls`")
        return str(_located(Path(source), info))
    (pattern, advice), name = SCHEMES[scheme], source.partition(":")[2]
    if not re.fullmatch(pattern, name):
        raise ValueError(advice)
    return f"{scheme}:{name}"


def _url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a URL like http://gpu-1:8080")
    if "@" in parts.netloc:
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


_STORE_URL = r"(?i:redis|valkey)(?i:s)?://([^/?#@\[\]]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/\d*)?(\?[^@]*)?"
StatePlace = Path | SecretStr | Literal["off"]  # a folder, or a URL that may hold a password


def _state(value: object, info: ValidationInfo) -> StatePlace:
    text = value.strip() if isinstance(value, str) else ""
    if value is False or text.lower() == "off":  # YAML reads `off` as false
        return "off"
    if text and not re.search(r"://|:\d+$", text):
        return _located(Path(text), info)
    if re.fullmatch(_STORE_URL, text):
        return SecretStr(text)
    raise ValueError(
        "write a folder, `off`, or a URL like redis://valkey:6379 with any password percent-encoded"
    )


def _expiry(value: object) -> datetime:
    """A date lasts to its end. With no zone, it is UTC."""
    try:
        text = str(value).strip().upper()
        moment = datetime.fromisoformat(text)
        if len(text) <= len("2030-01-31"):
            moment = datetime.combine(date.fromisoformat(text), time.max)
    except ValueError:
        raise ValueError("write a date like 2030-01-31, or a time like 2030-01-31T18:00+01:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Located = Annotated[Path, AfterValidator(_located)]


def _build(given: Any) -> int | str:
    name = str(given).strip().lower()
    if not re.fullmatch(r"[1-9]\d{0,8}|b\d{1,9}|v\d+(\.\d+){2}(-[a-z0-9.]+)?|latest", name, re.ASCII):
        raise ValueError("write a tag such as v1.0.0 or b11500, a number such as 9222, or latest")
    return int(name) if name.isdecimal() else name


BuildName = Annotated[int | str, PlainValidator(_build)]
Program = Annotated[Path, AfterValidator(_program)]
Source = Annotated[str, Field(min_length=1), AfterValidator(_source)]
Url = Annotated[str, AfterValidator(_url)]
Origin = Annotated[str, AfterValidator(_origin)]
Secret = Annotated[SecretStr, BeforeValidator(_not_a_number), AfterValidator(_secret)]
Name = Annotated[str, Field(pattern=r"^[^\s\x00-\x1f]{1,200}$")]
State = Annotated[StatePlace, PlainValidator(_state)]
Expiry = Annotated[datetime, BeforeValidator(_expiry)]
AnyCase = BeforeValidator(_lower)


def unknown(what: str, key: object, value: object, known: Sequence[str], otherwise: str) -> ValueError:
    """YAML reads `{system: Be brief, be kind}` and `{temperature: 0,7}` as two entries, the second empty."""
    near = difflib.get_close_matches(str(key).lower(), known, n=1)
    fix = f"did you mean `{near[0]}`?" if near else otherwise
    if value is None and not near:
        fix += ". In { }, a comma ends a value: put text in quotes, and write numbers like 2000 or 0.7"
    return ValueError(f"unknown {what} `{key}`; {fix}")


class Section(BaseModel):
    """The base of every mapping in the config: frozen, blind to letter case, and strict about keys."""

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
                for parent, field in cls.model_fields.items():
                    if isinstance(field.default, Section) and name in type(field.default).model_fields:
                        raise ValueError(f"`{name}` goes under `{parent}`")
                raise unknown("key", key, value, known, f"the keys here are {', '.join(known)}")
            if name in cleaned:
                raise ValueError(f"`{name}` is given twice")
            cleaned[name] = value
        return {name: value for name, value in cleaned.items() if value is not None}
