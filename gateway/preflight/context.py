"""Whether a prompt fits, by the backend's own count, which is asked for only when a bound cannot tell."""

from collections.abc import Awaitable, Callable, Sequence

import orjson
from cachetools import LRUCache

from gateway.core.types import Json
from gateway.dialects.base import AskBackend, Dialect, Prompt, Reading, count_tokens
from gateway.dialects.conversation import media_of, without_media
from gateway.policy.prefix import Mark

# No tokenizer averages this many bytes a token on real text. Past it, only a sample is tokenized.
HOPELESS_BYTES_PER_TOKEN = 64
SAMPLE_BYTES = 256 * 1024
CONVERSATIONS = 20_000
CountMedia = Callable[[Json], Awaitable[int]]


class PromptCounts:
    """Token counts of prompts that were served. A conversation's next turn is bounded by its last."""

    def __init__(self) -> None:
        self._tokens: LRUCache[tuple[str, bytes], int] = LRUCache(CONVERSATIONS)

    def note(self, identity: str, marks: Sequence[Mark], tokens: int) -> None:
        if marks and tokens:
            self._tokens[identity, marks[-1].digest] = tokens

    def bound(self, identity: str, marks: Sequence[Mark]) -> tuple[int, int]:
        """The tokens of its longest known beginning, and the most that it has in all. Else zeros."""
        for mark in reversed(marks):
            if (tokens := self._tokens.get((identity, mark.digest))) is not None:
                return tokens, tokens + marks[-1].size - mark.size
        return 0, 0


class Measure:
    """Counts the tokens of one request's prompts."""

    def __init__(
        self, dialect: Dialect, most: int, ask: AskBackend, count_media: CountMedia | None = None
    ) -> None:
        self._dialect, self._most, self._ask, self._count_media = dialect, most, ask, count_media
        self._small_answers: dict[str, Json] = {}

    async def count(self, body: Json, prompt: Prompt) -> tuple[int, bool]:
        """Its tokens, and whether that is an estimate: tokenizing megabytes would look like a stall."""
        if self._count_media and (media := [part for each in body["messages"] for part in media_of(each)]):
            body = body | {"messages": without_media(body["messages"])}
            tokens, estimated = await self.count(body, prompt._replace(size=len(orjson.dumps(body))))
            return tokens + sum([await self._count_media(part) for part in media]), estimated
        hopeless = prompt.size > max(self._most * HOPELESS_BYTES_PER_TOKEN, 4 * SAMPLE_BYTES)
        if hopeless and not _is_tokens(prompt):
            text = orjson.dumps(body if prompt.templated else prompt.value)
            sampled = await count_tokens(text[:SAMPLE_BYTES].decode(errors="ignore"), self._ask)
            return max(sampled * len(text) // SAMPLE_BYTES, self._most + 1), True
        return await self._dialect.count(body, prompt, self._ask_once), False

    async def turns_to_drop(self, body: Json, prepared: Callable[[Reading], Json], room: int) -> int:
        """The fewest oldest turns to drop that leave `room` for the answer; or all that can be dropped."""

        async def enough(turns: int) -> bool:
            if (shorter := self._dialect.shortened(body, turns)) is None:
                return True
            reading = self._dialect.read(shorter)
            tokens, _ = await self.count(prepared(reading), reading.prompts[0])
            return tokens + room <= self._most

        low, high = 0, 1
        while not await enough(high):
            low, high = high, high * 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if await enough(middle) else (middle, high)
        return high if self._dialect.shortened(body, high) else high - 1

    async def _ask_once(self, path: str, body: Json) -> Json:
        """A rerank request asks the same small questions for each of its documents."""
        if path == "/apply-template" or len(key := orjson.dumps([path, body]).decode()) > 4096:
            return await self._ask(path, body)
        if key not in self._small_answers:
            self._small_answers[key] = await self._ask(path, body)
        return self._small_answers[key]


def _is_tokens(prompt: Prompt) -> bool:
    return isinstance(prompt.value, list) and all(isinstance(part, int) for part in prompt.value)
