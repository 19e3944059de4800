"""A change of engine, flags or files to a model that has worked, and the trial that it must pass.

The entry that has worked is kept until a process of the new one has loaded and answered. Where memory allows,
that process starts beside the old ones. Otherwise it takes their place once their streams have ended, while
new requests wait. If it fails, the old entry goes on serving, and the status says why.
"""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import orjson

from gateway.backend.backend import do_least_work
from gateway.backend.errors import checked
from gateway.backend.http import Endpoint
from gateway.backend.log import telling_lines
from gateway.backend.process import output_of
from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.core.errors import Code, GatewayError
from gateway.core.model import Kind
from gateway.library.models.header import identify
from gateway.node.entry import Entry
from gateway.placement.command import Launch

RETRY_SECONDS = 60
_WORD = "xyzzy"
_UNDER_A_GRAMMAR = {"prompt": "Hello", "grammar": f'root ::= "{_WORD}"', "n_predict": 16, "stop": []}
_UNDER_A_GRAMMAR |= {"ignore_eos": False, "cache_prompt": False}


@dataclass(eq=False, slots=True)
class Change:
    """A model's entry that has worked, and the new entry that is to replace it."""

    old: Entry
    new: Entry
    files: list[str]  # the identities of the files that `new` names, when it was made
    refusal: str | None = None  # kept while it is tried again
    retry_at: float | None = None  # set from its refusal until it is tried again
    _seen: list[str] | None = None

    @property
    def on_trial(self) -> bool:
        return self.retry_at is None

    @property
    def can_return(self) -> bool:
        """Whether the old entry could be loaded again: none of its files has been replaced."""
        old, new = self.old.engine, self.new.engine
        rebuilt = old and new and old.server == new.server and old.identity != new.identity
        return bool(old and old.server.exists()) and not rebuilt and not self.old.replaced

    def refuse(self, reason: str, loaded: bool) -> None:
        """A load may interrupt the model, so a change that got that far is not repeated as it is."""
        self.refusal, self.retry_at = reason, math.inf if loaded else time.monotonic() + RETRY_SECONDS

    def is_due(self, folder: Path) -> bool:
        """Whether to try a refused change again, as when a copy has ended. Call it at intervals."""
        if self.retry_at is None:
            return False
        before, self._seen = self._seen, named_files(self.new.model.settings, folder)
        return before == self._seen and (self._seen != self.files or time.monotonic() > self.retry_at)


def named_files(settings: ModelSettings, folder: Path) -> list[str]:
    names = (settings.source, settings.mmproj, *(file for _, file in flags.files(settings.args)))
    return [identify(folder / name) for name in names if name]


async def check_flags(launch: Launch, folder: Path) -> None:
    """Has llama-server parse the command line, so that a typo interrupts nothing. Raises GatewayError."""
    printed = await output_of([*launch.command(), "--help"], launch.build.env, folder, errors=True)
    if "--ctx-size" not in flags.in_help(printed):
        reason = " ".join(telling_lines(printed.splitlines(), 2))
        raise GatewayError(Code.MODEL_UNAVAILABLE, reason or "llama-server ends in silence on these flags")


async def check_answer(endpoint: Endpoint, kind: Kind, patience: float) -> None:
    """Raises ValueError, GatewayError or TransportError unless it answers, and obeys a grammar."""
    if kind is not Kind.CHAT:
        if not await do_least_work(endpoint, kind, patience):
            raise ValueError(f"it refuses a request for {kind}")
        return
    response = await endpoint.fetch("POST", "/completion", orjson.dumps(_UNDER_A_GRAMMAR), patience)
    # Flags in `args` may cut the answer short, or show the token that ends it.
    said = orjson.loads(checked(response)).get("content")
    if not said or not _WORD.startswith(said[: len(_WORD)]):
        raise ValueError("its answer does not obey a grammar")
