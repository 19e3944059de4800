"""Cuts the inputs of an embedding or rerank request that asks for it, by the backend's own tokens."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend
from gateway.dialects.ollama.vectors import SpecialTokens
from gateway.dialects.vectors import UNCUT, Cut, Rerank, documents_key
from gateway.request.stages import Prepared

CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a text fills the context
MAX_CHARACTERS = 2**20  # of a text that is to be cut, no more is read
SEAMS = 4  # tokens that a reranker's template may gain where it meets the two texts


async def with_inputs_cut(request: Prepared, ask: AskBackend) -> Prepared:
    """The reply's headers say how many were cut. A server of OpenAI's API gets the options instead."""
    body, prompts, dialect = request.body, request.reading.prompts, request.dialect
    if not (cut := Cut.asked_by(body)) or request.reading.media or not request.capabilities.llama_cpp:
        return request
    most = min(filter(None, (cut.total, request.capabilities.n_ctx)))
    least = min(filter(None, (most, cut.query, cut.document)))
    if not cut.total and all(each.size <= least for each in prompts):
        return request
    cutter, before = _Cutter(ask, cut.keeps_end), [each.value for each in prompts]
    if isinstance(dialect, Rerank):
        key, around = documents_key(body), await dialect.around(ask)
        room = most - around - (SEAMS if around > SPECIAL_TOKENS else 0)
        query, documents = await cutter.pairs(body["query"], body[key], cut, room)
        reading = dialect.read(body | {"query": query, key: documents})
        reading = reading._replace(body=reading.body | {UNCUT: body[key]})
    else:
        frame = SpecialTokens.around(await cutter.tokenize("a"), await cutter.tokenize("a", special=True))
        reading = dialect.read(body | {"input": [await cutter.input(each, frame, most) for each in before]})
    if changed := sum(old != new.value for old, new in zip(before, reading.prompts, strict=True)):
        request.reply.headers["X-Gateway-Truncated-Inputs"] = str(changed)
    return replace(request, reading=reading, body=reading.body) if changed else request


async def cut_to_fit(run: Callable[[Json], Awaitable[bytes]], body: Json) -> bytes:
    """Runs a request again with each limit that a refusal names: a remote server hides its physical batch."""
    most = None
    while True:
        try:
            return await run(body | {"truncate_prompt_tokens": most} if most else body)
        except GatewayError as error:
            limit = error.details.get("n_ctx") if error.code is Code.CONTEXT_LENGTH_EXCEEDED else None
            if not limit or (most and limit >= most):
                raise
            most = limit


@dataclass(frozen=True)
class _Cutter:
    """Keeps the start, or the end, of texts."""

    ask: AskBackend
    keeps_end: bool

    async def input(self, value: Any, frame: SpecialTokens, most: int) -> Any:
        """An embedding's input. A text that is cut becomes tokens, which keeps its length exact."""
        if not isinstance(value, str):
            return self._kept(value, most)
        room = max(most - len(frame.before) - len(frame.after), 1)
        tokens = await self._too_many(value, room, parse=True)
        return frame.fit(self._kept(tokens, room), most) if tokens else value

    async def pairs(self, query: str, documents: list[str], cut: Cut, room: int) -> tuple[str, list[str]]:
        """A query and documents, each pair of which fits `room`. A long query may keep half of it."""
        query = await self._text(query, min(cut.query or room, room - 1))
        if len(await self.tokenize(query)) > room // 2:
            longest = max([len(await self._enough(each, room)) for each in documents])
            query = await self._text(query, max(room // 2, room - min(longest, cut.document or room)))
        room = min(room - len(await self.tokenize(query)), cut.document or room)
        return query, [await self._text(each, room) for each in documents]

    async def tokenize(self, text: str, special: bool = False, parse: bool = False) -> list[int]:
        body = {"content": text, "add_special": special, "parse_special": parse}
        return list((await self.ask("/tokenize", body))["tokens"])

    async def _text(self, text: str, most: int) -> str:
        """A reranker takes no tokens, and a text that is made from some may have more of them."""
        keep = most = max(most, 1)
        tokens = await self._too_many(text, most)
        while tokens and keep > 0:
            text = (await self.ask("/detokenize", {"tokens": self._kept(tokens, keep)}))["content"]
            if (count := len(await self.tokenize(text))) <= most:
                break
            keep = max(keep * most // count, keep > 1)
        return text

    async def _too_many(self, text: str, most: int, parse: bool = False) -> list[int]:
        """The tokens to cut from, or none if the text can stay whole."""
        tokens = await self._enough(text, most, parse) if len(text.encode()) >= most else []
        return tokens if len(tokens) > most or len(text) > MAX_CHARACTERS else []

    async def _enough(self, text: str, most: int, parse: bool = False) -> list[int]:
        """All its tokens, or more than `most` from the side that is kept."""
        window = min(max(most, 1) * CHARACTERS_PER_TOKEN, MAX_CHARACTERS)
        while True:
            tokens = await self.tokenize(self._kept(text, window), parse=parse)
            # The window may end within a word, so the tokens at its edge are not to be kept.
            if len(tokens) > most + SPECIAL_TOKENS or window >= min(len(text), MAX_CHARACTERS):
                return tokens
            window = min(window * 4, MAX_CHARACTERS)

    def _kept(self, items: Any, count: int) -> Any:
        return items[-count:] if self.keeps_end else items[:count]
