"""The models that were pulled, created or added while the gateway ran: models.json under `state`."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson
from pydantic import TypeAdapter, ValidationError

from gateway.accounts.store import default_folder
from gateway.config.durable import exclusively, replace_file
from gateway.config.fields import StatePlace
from gateway.config.load import refusal_of
from gateway.config.models import ModelSettings
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json

VERSION = 1  # see docs/reference/storage.md
Records = dict[str, Json]  # by name, each model's entry as the config would have it
_RECORDS = TypeAdapter(Records)


class AddedModels:
    """The stored records. They go with this machine's disk, so they stay here when `state` is Valkey."""

    def __init__(self, state: StatePlace | None) -> None:
        folder = state if isinstance(state, Path) else default_folder()
        self.file = None if state == "off" else folder / "models.json"
        self._in_memory: Records = {}

    def identity(self) -> str | None:
        """None until a model is stored. The path would not do, as it is the same in every container."""
        with suppress(OSError):
            if self.file:
                return f"{self.file} #{self.file.with_suffix('.id').read_text(errors='replace')}"
        return None

    def read(self) -> Records:
        if self.file is None:
            return dict(self._in_memory)
        try:
            stored = orjson.loads(self.file.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError("it was written by a later release")
            return _RECORDS.validate_python(stored["models"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise GatewayError(Code.MODEL_UNAVAILABLE, f"cannot read {self.file}: {reason}") from None

    @contextmanager
    def editing(self) -> Iterator[Records]:
        """Blocks. The change is on disk when it ends. A file that cannot be read is never written over."""
        if self.file is None:
            yield self._in_memory
            return
        try:
            with exclusively(self.file.parent):
                yield (records := self.read())
                if not self.identity():
                    replace_file(self.file.with_suffix(".id"), secrets.token_hex(4).encode())
                stored = {"version": VERSION, "models": records}
                replace_file(self.file, orjson.dumps(stored, option=orjson.OPT_INDENT_2))
        except OSError as error:
            message = (
                f"cannot write {self.file}: {error.strerror}; set `state` to a folder that can be written"
            )
            raise GatewayError(Code.MODEL_UNAVAILABLE, message) from None


def with_record(settings: Settings, name: str, record: Json) -> Settings:
    """Raises GatewayError if the record is faulty, or does not go with the other models."""
    if taken := settings.names.exact(name):
        raise invalid(f"the config has a model '{taken}' of this name", "name")
    try:
        return settings.with_models({name: ModelSettings.model_validate(record)})
    except ValidationError as error:
        raise refusal_of(error) from None
    except ValueError as error:
        raise invalid(str(error)) from None
