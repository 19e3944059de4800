"""Who is let in while the files behind a running gateway change.

A reload may catch a file that is faulty or half written. Such a file can take rights away, and never gives
any: a revoked key stops at once, and a line that has lost its end makes no weaker key.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TypeVar

from pydantic import SecretStr

from gateway.config import key_file
from gateway.config.keys import Anonymous, ApiKey, Grant
from gateway.config.load import ENV_PREFIX, ConfigError, Sources, cut_short, parse_yaml
from gateway.config.settings import Settings
from gateway.core.model import name_key
from gateway.core.types import Json

G = TypeVar("G", bound=Grant)
_ACCESS = ("api_keys", "anonymous", "cluster_secret")
_ENTRY = re.compile(r"^(\w+) *:.*?(?=^[^\s#-]|\Z)", re.MULTILINE | re.DOTALL)  # at the top level of YAML


class Keyring:
    """Decides which API keys are in force after a reload, whether that succeeded or not."""

    def __init__(self, settings: Settings) -> None:
        self._good = self._in_force = settings
        self._text = settings.text  # the latest that was not blank: a file being replaced says nothing
        self._names = {key.identity: key.name for key in settings.api_keys}  # of every key so far

    @property
    def in_force(self) -> Settings:
        return self._in_force

    def accept(self, new: Settings, file: Path | None) -> Settings:
        """The settings to apply. Raises ConfigError if they give rights and may be cut short."""
        old = self._good
        known = {key.key: key for key in old.api_keys}
        gaining = [key for key in new.api_keys if not _within(key, known.get(key.key))]
        for key in gaining:
            if key.unended and not (key.key_file and _is_whole_secret(key, old)):
                raise cut_short(key.unended)
        config = _words(key_file.without_comments(new.text))
        gains = (
            any(_is_listed(key, config) for key in gaining)
            or not _within(new.anonymous, old.anonymous)
            or new.key_of_fronts not in (None, old.key_of_fronts)
            or (new.allow_keyless and old.is_guarded and not new.is_guarded)
        )
        if gains and file and new.text != old.text and not key_file.is_mounted(file):
            if _ends_in_a_grant(new.text):
                raise cut_short(file)
            if old.text.startswith(new.text):
                raise ConfigError(
                    f"{file}: it has only lost its end, which would widen access; if you meant that, "
                    "end it with a comment"
                )
        keys, self._text = tuple(self._named(new.api_keys)), new.text
        self._good = self._in_force = new.model_copy(update={"api_keys": keys})
        return self._good

    def revoke(self, sources: Sources) -> Settings:
        """The last good settings, less the rights that the faulty files no longer give."""
        good = self._good
        if (text := _text_of(sources.file, self._text)).strip():
            self._text = text
        text = self._text
        variables = (value for name, value in sources.environ.items() if name.startswith(ENV_PREFIX))
        config = _words(" ".join((key_file.without_comments(text), *variables)))
        written = _legible(text, sources.file or Path())
        listed = ""
        if good.api_keys_file and (_words(good.api_keys_file.name) <= config or "api_key_file" in config):
            unread = " ".join(_plain(key.key) for key in self._in_force.api_keys)
            listed = key_file.without_comments(_text_of(good.api_keys_file, unread))
        now = {_origin(key): key for key in (*self._in_force.api_keys, *_keys_in(written, listed, good))}
        words = config | _words(listed)
        keys = (_narrowed(key, now.get(_origin(key), key)) for key in good.api_keys if _is_listed(key, words))
        anonymous = None
        if good.anonymous and "anonymous" in map(str.lower, config):
            anonymous = self._in_force.anonymous or good.anonymous
            with contextlib.suppress(ValueError):
                anonymous = _narrowed(good.anonymous, Anonymous.model_validate(written.get("anonymous")))
        keeps_secret = good.is_front or _plain(good.cluster_secret) in config
        self._in_force = good.model_copy(
            update={
                "api_keys": tuple(filter(None, keys)),
                "anonymous": anonymous,
                "cluster_secret": good.cluster_secret if keeps_secret else None,
                "allow_keyless": good.allow_keyless and not good.is_guarded,
            }
        )
        return self._in_force

    def _named(self, keys: Sequence[ApiKey]) -> Iterator[ApiKey]:
        """A key with no name keeps its number, and that number never passes to another."""
        given = {key.identity for key in keys}
        taken = given.union(self._names.values())
        unused = (name for name in map("key-{}".format, count(1)) if name not in taken)
        for key in keys:
            name = key.name if key.name == key.identity else self._names.get(key.identity)
            if name is None or (name in given and name != key.identity):
                name = next(unused)
            self._names[key.identity] = name
            yield key.model_copy(update={"name": name})


def _narrowed(old: G, new: G) -> G | None:
    """The old grant, less the models, admin's rights and time that the new one lacks."""
    less: Json = {}
    if new.models is not None and "*" not in new.models:
        before = set(map(name_key, ["*"] if old.models is None else old.models))
        less["models"] = tuple(each for each in new.models if before & {"*", name_key(each)})
        if before and not less["models"]:
            return None  # an empty list would let it read all metrics
    if isinstance(old, ApiKey) and isinstance(new, ApiKey):
        less["admin"] = old.admin and new.admin
        less["expires"] = min(filter(None, (old.expires, new.expires)), default=None)
    return old.model_copy(update=less)


def _within(new: Grant | None, old: Grant | None) -> bool:
    """Whether the new grant gives nothing that the old one did not."""
    if not (new and old):
        return new is None
    both, terms = _narrowed(old, new), ("identity", "models", "limits", "priority", "admin", "expires")
    return all(getattr(both, each, None) == getattr(new, each, None) for each in terms)


def _is_whole_secret(key: ApiKey, old: Settings) -> bool:
    """Of a `key_file`, which holds nothing else: too long to guess, and not the start of a known one."""
    secret, known = _plain(key.key), {_plain(each.key) for each in old.api_keys}
    return secret in known or (
        len(secret) >= key_file.UNGUESSABLE and not any(each.startswith(secret) for each in known)
    )


def _ends_in_a_grant(text: str) -> bool:
    last = "".join(_ENTRY.findall(text)[-1:]).lower()
    return last in _ACCESS and key_file.is_unended(text) and not text.endswith(("]", "}"))


def _legible(text: str, file: Path) -> Json:
    """The top-level entries that can be read, each by itself."""
    found: Json = {}
    for entry in _ENTRY.finditer(text):
        with contextlib.suppress(ConfigError):
            found |= parse_yaml(entry[0], file)
    return found


def _keys_in(written: Json, listed: str, good: Settings) -> Iterator[ApiKey]:
    entries = written.get("api_keys")
    for entry in entries if isinstance(entries, list) else ():
        with contextlib.suppress(ValueError):
            yield ApiKey.model_validate(entry, context={"folder": good.folder})
    for line in listed.splitlines():
        with contextlib.suppress(ValueError):
            yield ApiKey.model_validate(key_file.entry_of(line))


def _origin(key: ApiKey) -> object:
    return key.key_env or key.key_file or key.key


def _is_listed(key: ApiKey, words: set[str]) -> bool:
    """By its mere mention, which a fault of syntax or a misspelt key leaves in place."""
    secret = _plain(key.key)
    if key.key_file:
        return _words(key.key_file.name) <= words and _text_of(key.key_file, secret).strip() == secret
    return (key.key_env or secret) in words


def _words(text: str) -> set[str]:
    """Each word, with and without what YAML or a path may put around it."""
    return {
        word
        for edge in (r"\s", r"""[\s"'\[\]{},]""", r"""[\s"'\[\]{},:/]""")
        for word in re.split(edge, text)
    }


def _text_of(path: Path | None, otherwise: str) -> str:
    """A file that was deleted lists nobody. One that cannot be read says nothing new."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path else ""
    except OSError as error:
        return "" if isinstance(error, FileNotFoundError) else otherwise


def _plain(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""
