"""Builds the prompt of /infill for a backend whose batch the gateway has lowered.

llama-server clips the code around the cursor to its batch size. So the prompt is put together here, clipped
as under the default batch, and sent as a completion.
"""

import re
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from gateway.config import flags
from gateway.core.capabilities import Capabilities
from gateway.core.edits import without
from gateway.core.errors import Code, GatewayError
from gateway.dialects.base import AskBackend, Reading
from gateway.dialects.completions import Infill, Native
from gateway.request.leasing.failover import Failover
from gateway.request.stages import Admitted

DEFAULT_BATCH = 2048
_CHUNK = {"filename": "~F~", "text": "~T~"}
_PROBE = {"input_prefix": "~P~", "input_suffix": "~S~", "input_extra": [_CHUNK] * 2, "n_predict": 1}
_LAYOUT = re.compile(r"(.*?)(?:~F~\n ?)?~T~(.*?)(~F~\n ?)?~T~(.*)~([PS])~(.*)~[PS]~(.*)", re.DOTALL)


class Frame(NamedTuple):
    """The tokens that a server puts around the parts of an infill."""

    before_files: list[int]
    before_file: list[int]
    after_files: list[int]
    opening: list[int]
    between: list[int]
    closing: list[int]
    names_files: bool
    suffix_first: bool


class InfillPrompts:
    def __init__(self, failover: Failover) -> None:
        self._failover = failover
        self._frames: LRUCache[object, Frame] = LRUCache(256)

    def is_needed(self, request: Admitted, replica: Capabilities) -> bool:
        is_infill = isinstance(request.dialect, Infill) and "input_prefix" in request.reading.body
        return is_infill and replica.lowered_batch

    async def read(self, request: Admitted, replica: Capabilities) -> Reading:
        ask, body = partial(self._failover.ask, request), request.reading.body
        args = request.model.settings.args
        if (frame := self._frames.get(key := (request.model.identity, *args))) is None:
            frame = self._frames[key] = await _learn_frame(ask)
        files: list[int | str] = [*frame.before_files]
        for chunk in body.get("input_extra") or ():
            name = [f"{chunk.get('filename', 'tmp')}\n"] if frame.names_files else []
            files += [*frame.before_file, *name, chunk["text"]]
        extra = await _tokens(ask, [*files, *frame.after_files])
        prefix, suffix = await _tokens(ask, body["input_prefix"]), await _tokens(ask, body["input_suffix"])
        typed = await _tokens(ask, body.get("prompt"), parse_special=True)

        prefix = prefix[-3 * DEFAULT_BATCH // 4 :] + typed
        suffix = suffix[: max(DEFAULT_BATCH // 4 - 2 - len(typed), 0)]
        room = replica.n_ctx - DEFAULT_BATCH - 2 * (flags.number(args, flags.MAX_TOKENS) or -1)
        first, second = (suffix, prefix) if frame.suffix_first else (prefix, suffix)
        prompt = (extra[-room:] if room > 0 else []) + frame.opening + first + frame.between + second
        rest = without(body, "input_prefix", "input_suffix", "input_extra")
        return Native().read(rest | {"prompt": prompt + frame.closing})


async def _learn_frame(ask: AskBackend) -> Frame:
    if not (found := _LAYOUT.fullmatch((await ask(Infill.path, _PROBE)).get("prompt", ""))):
        raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, "for /infill, add `--batch-size 2048` to `args`")
    start, before_file, name, middle, first, between, closing = found.groups()
    head, separator, lead, *rest = [
        await _tokens(ask, text.strip(" "), parse_special=True)  # some tokenizers put a space before a text
        for text in (start.removesuffix(before_file), before_file, middle, between, closing)
    ]
    bos = (await ask("/tokenize", {"content": "", "add_special": True}))["tokens"][:1]
    at = -2 if bos and lead[-2:-1] == bos else -1
    return Frame(head, separator, lead[:at], lead[at:], rest[0], rest[1], bool(name), first == "S")


async def _tokens(ask: AskBackend, content: object, parse_special: bool = False) -> list[int]:
    body = {"content": content, "parse_special": parse_special}
    return list((await ask("/tokenize", body))["tokens"]) if content else []
