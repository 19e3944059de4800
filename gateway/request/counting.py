"""Whether a prompt fits, by the backend's own count, which is asked for only when a bound cannot tell."""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence

import orjson
from cachetools import LRUCache

from gateway.core.types import Json
from gateway.dialects import conversation
from gateway.dialects.base import AskBackend, Dialect, Prompt, Reading, count_tokens
from gateway.dialects.conversation import MANY_MESSAGES, media_of, without_media
from gateway.fleet.prefix import PrefixMark
from gateway.request.rendering import count_messages

# No tokenizer averages this many bytes a token on real text. Past it, only a sample is tokenized.
HOPELESS_BYTES_PER_TOKEN = 64
USUAL_BYTES_PER_TOKEN = 5  # of messages as JSON
LEAST_TOKENS_PER_MESSAGE = 2  # one that sets it apart, and one of its own
GUESSES = 6  # at how many turns fit, before the search falls back on halving
SAMPLE_BYTES = 256 * 1024
CONVERSATIONS = 20_000
CountMedia = Callable[[Json], Awaitable[int]]


class PromptCounts:
    """Token counts of prompts that were served. A conversation's next turn is bounded by its last."""

    def __init__(self) -> None:
        self._tokens: LRUCache[tuple[str, bytes], int] = LRUCache(CONVERSATIONS)

    def note(self, identity: str, marks: Sequence[PrefixMark], tokens: int) -> None:
        if marks and tokens:
            self._tokens[identity, marks[-1].digest] = tokens

    def bound(self, identity: str, marks: Sequence[PrefixMark]) -> tuple[int, int]:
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
        is_long = self._dialect.templated and count_messages(body["messages"]) > MANY_MESSAGES
        if is_long and (estimate := await self._surely_over(body, prompt)):
            return estimate, True
        hopeless = prompt.size > max(self._most * HOPELESS_BYTES_PER_TOKEN, 4 * SAMPLE_BYTES)
        if hopeless and not _is_tokens(prompt):
            sample = _sample(body if prompt.templated else prompt.value)
            sampled = await count_tokens(sample.decode(errors="ignore"), self._ask)
            return max(sampled * prompt.size // len(sample), self._most + 1), True
        return await self._dialect.count(body, prompt, self._ask_once), False

    async def turns_to_drop(self, body: Json, prepared: Callable[[Reading], Json], room: int) -> int:
        """The fewest oldest turns to drop that leave `room` for the answer; or all that can be dropped.

        Each guess comes from the last two counts, so that few are needed and none is of much more than fits.
        """
        turns, sizes = conversation.count_turns(body["messages"]), conversation.tail_sizes(body["messages"])
        fits, too_many = 1, min(len(sizes), turns)  # turns to keep
        size, tokens, rate, guesses = 0, 0, float(USUAL_BYTES_PER_TOKEN), GUESSES
        while too_many - fits > 1:
            guess = bisect_right(sizes, size + (self._most - room - tokens) * rate) - 1
            keep = min(max(guess, fits + 1), too_many - 1) if guesses > 0 else (fits + too_many) // 2
            reading = self._dialect.read(self._dialect.shortened(body, turns - keep) or body)
            counted, _ = await self.count(prepared(reading), reading.prompts[0])
            fits, too_many = (keep, too_many) if counted + room <= self._most else (fits, keep)
            rate = (sizes[keep] - size) / (counted - tokens) if counted != tokens else rate
            size, tokens, guesses = sizes[keep], counted, guesses - 1
        return max(turns - fits, 0)

    async def _surely_over(self, body: Json, prompt: Prompt) -> int | None:
        """An estimate for a long history, if its number of messages or its newest turns are too much."""
        history = body["messages"]
        if (least := LEAST_TOKENS_PER_MESSAGE * count_messages(history)) > self._most:
            return least
        conversation.check_count(history)
        if prompt.size < 2 * USUAL_BYTES_PER_TOKEN * self._most:
            return None
        sizes, turns = conversation.tail_sizes(history), conversation.count_turns(history)
        keep = bisect_right(sizes, 1.5 * USUAL_BYTES_PER_TOKEN * self._most)
        if keep >= len(sizes) - 1 or sizes[keep] > HOPELESS_BYTES_PER_TOKEN * self._most:
            return None
        newest = self._dialect.shortened(body, turns - keep) or body
        tokens = await self._dialect.count(newest, prompt, self._ask)
        return tokens * sizes[-1] // sizes[keep] if tokens > self._most else None

    async def _ask_once(self, path: str, body: Json) -> Json:
        """A rerank request asks the same small questions for each of its documents."""
        if path == "/apply-template" or len(key := orjson.dumps([path, body]).decode()) > 4096:
            return await self._ask(path, body)
        if key not in self._small_answers:
            self._small_answers[key] = await self._ask(path, body)
        return self._small_answers[key]


def _sample(value: object) -> bytes:
    """The start of its text. Encoding all of a large one would hold up streams."""
    sample, todo = bytearray(), [value]
    while todo and len(sample) < SAMPLE_BYTES:
        if isinstance(item := todo.pop(), dict | list | tuple):
            todo += reversed(item.values() if isinstance(item, dict) else item)
        else:
            sample += f" {str(item)[:SAMPLE_BYTES]}".encode()
    return bytes(sample[:SAMPLE_BYTES])


def _is_tokens(prompt: Prompt) -> bool:
    return isinstance(prompt.value, list) and all(isinstance(part, int) for part in prompt.value)
