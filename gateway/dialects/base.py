"""What the pipeline asks of an API. A dialect knows its API's shapes and nothing else.

The body that the client sent is what the backend gets, with a few fields edited in place.
"""

import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.dialects.answer import Carried, Piece, Usage
from gateway.dialects.constraints import Constraints
from gateway.dialects.shapes import OPENAI, Shape
from gateway.wire import sse

AskBackend = Callable[[str, Json], Awaitable[Json]]
SPECIAL_TOKENS = 8  # at most this many are put around a text
_PROMPT_TOKENS = re.compile(rb'"(?:prompt_tokens|input_tokens|tokens_evaluated)": ?(\d{1,9})')
_GENERATED_TOKENS = re.compile(rb'"(?:completion_tokens|output_tokens|tokens_predicted)": ?(\d{1,9})')


@dataclass(frozen=True, slots=True)
class Prompt:
    """One input that must fit the context."""

    param: str
    value: Any  # what the dialect's `count` takes
    size: int  # bytes of text, which is at least its number of tokens
    templated: bool = False  # the chat template adds text of its own


@dataclass(frozen=True, slots=True)
class Reading:
    """What a dialect finds in a request."""

    constraints: Constraints = field(default_factory=Constraints)
    prompts: Sequence[Prompt] = ()
    parts: Sequence[bytes] = ()  # the prompt in order; the first part names the conversation
    token_ids: dict[str, Sequence[Any]] = field(default_factory=dict)  # by param; other values are ignored
    media: Sequence[str] = ()  # URLs, `data:` ones included; a prompt with media cannot be counted ahead
    prefill: str = ""
    slots: int = 0  # how many it would keep busy; for generation, the number of choices


class Dialect:
    """A route with one request and one JSON response."""

    api: str  # the label in logs and metrics
    path: str  # on the backend
    method = "POST"
    kind: Kind | None = None
    shape: Shape = OPENAI
    needs: str | None = None  # what a legacy build lacks for it
    needs_parts = False  # whether llama-server hands the template all its text as lists of parts

    def read(self, body: Json) -> Reading:
        """Checks the body's types, and edits what llama-server would misread. Safe to call twice."""
        return Reading()

    async def count(self, prompt: Prompt, ask: AskBackend) -> int:
        """The backend's own count of a prompt's tokens."""
        return await count_tokens(prompt.value, ask)

    def shortened(self, body: Json, turns: int) -> Json | None:
        """A copy without its oldest `turns` turns, or None if the last turn would go too."""
        return None

    def amended(self, response: bytes, body: Json) -> bytes:
        """A whole response, with what llama-server left undone."""
        return response

    def reported_usage(self, response: bytes) -> Usage | None:
        """What a whole response says that it used. Vectors are large, so it is searched and not parsed."""
        prompt, generated = _PROMPT_TOKENS.findall(response), _GENERATED_TOKENS.findall(response)
        return Usage(int(prompt[-1]), 0, int(generated[-1]) if generated else 0) if prompt else None


class Generative(Dialect):
    """A route that generates. The backend streams even to a client that does not, unless the answer is brief.

    Only in a stream does llama-server reliably notice a hang-up.
    """

    kind = Kind.CHAT
    # Matches every event that may close the stream or be an error. Others are relayed unread.
    notable: re.Pattern[bytes]
    terminator = b""
    limit_keys: tuple[str, ...] = ("n_predict", "max_completion_tokens", "max_tokens")
    stop_key = "stop"

    # The request.

    def for_backend(self, body: Json) -> Json:
        return body | {"stream": True}

    def needs_plain(self, body: Json) -> bool:
        """Whether llama-server refuses to stream this request."""
        return False

    def plain_equals_assembled(self, body: Json) -> bool:
        """Whether llama-server's own plain answer is what `assemble` would give."""
        return False

    def max_tokens(self, body: Json) -> int | None:
        for key in self.limit_keys:
            if (limit := body.get(key)) is not None:
                return limit if limit >= 0 else None
        return None

    @abstractmethod
    def continued(self, body: Json, text: str) -> Json | None:
        """A copy that continues from `text`, or None if this request cannot be prefilled."""

    # The events.

    @abstractmethod
    def pieces(self, event: Json) -> list[Piece]:
        """What an event adds to the answer; nothing for an empty delta."""

    @abstractmethod
    def is_closing(self, event: Json) -> bool:
        """Whether an event belongs to the ending, which is held back until the answer is verified."""

    @abstractmethod
    def finishes(self, closing: list[Json], body: Json, n_ctx: int) -> dict[int, bool]:
        """For each choice that has ended, whether it was cut."""

    @abstractmethod
    def usage(self, first: Json, closing: list[Json]) -> Usage:
        """From this backend's first event and its ending."""

    @abstractmethod
    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        """The closing events as the client gets them: usage made whole, and `cut` choices marked so."""

    @abstractmethod
    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Any:
        """The response to a request that does not stream, from its events and its `ending`."""

    def encode(self, event: Json) -> bytes:
        return sse.encode(event)

    def is_droppable_prose(self, event: Json) -> bool:
        """Whether an event is only text, and the stream stays well-formed without it."""
        return False


async def count_tokens(content: Any, ask: AskBackend, special: bool = True) -> int:
    """Of a text, or of a list of texts and token ids."""
    if isinstance(content, list) and not any(isinstance(part, str) for part in content):
        return len(content)
    body = {"content": content, "add_special": special, "parse_special": special}
    return len((await ask("/tokenize", body))["tokens"])
