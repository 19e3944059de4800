"""What the pipeline asks of an API. A dialect knows its API's shapes and nothing else."""

import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import Carried, Piece
from gateway.dialects.constraints import NONE, Constraints
from gateway.dialects.framing import OPENAI, Framing

AskBackend = Callable[[str, Json], Awaitable[Json]]
Send = Callable[[bytes], None]  # takes whole events
SPECIAL_TOKENS = 8  # at most this many are put around a text
CARRIED = "tokens_carried"
_PROMPT_TOKENS = re.compile(rb'"(?:prompt_tokens|tokens_evaluated)": ?(\d{1,9})')
_GENERATED_TOKENS = re.compile(rb'"(?:completion_tokens|tokens_predicted)": ?(\d{1,9})')


class Prompt(NamedTuple):
    """One input that must fit the context."""

    param: str
    size: int  # bytes of text, which is at least its number of tokens
    value: Any = None  # None for a chat, where the template renders the whole body

    @property
    def templated(self) -> bool:
        return self.value is None


class Reading(NamedTuple):
    """A parsed request: its body, and the prompts, constraints and media found in it."""

    body: Json  # the same request, spelt so that llama-server reads all of it
    constraints: Constraints = NONE
    prompts: Sequence[Prompt] = ()
    parts: Sequence[bytes] = ()  # the prompt in order; the first part names the conversation
    token_ids: Mapping[str, Sequence[Any]] = MappingProxyType({})  # by param; other values are ignored
    media: Sequence[str] = ()  # URLs, `data:` ones included; a prompt with media cannot be counted ahead
    prefill: str = ""
    slots: int = 0  # how many it would keep busy; for generation, the number of choices
    left_out: Collection[str] = ()  # the fields of a chat and its messages that no template renders

    @property
    def choices_per_prompt(self) -> int:
        return self.slots // len(self.prompts)


class Dialect:
    """The adapter for one API route, with one request and one JSON response."""

    api: str  # the label in logs and metrics
    path: str
    method = "POST"
    kind: Kind | None = None
    framing: Framing = OPENAI
    templated = False  # whether its body is a chat, which the model's template renders
    token_advice = ""  # for a client whose token ids are not the model's

    def read(self, body: Json) -> Reading:
        """Checks the body's types. Reading the result's body again changes nothing."""
        return Reading(body)

    def target(self, model: str) -> str:
        """The path and query on the backend."""
        return self.path

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        """The backend's own count of the tokens of one of the body's prompts."""
        return await count_tokens(prompt.value, ask)

    async def count_all(self, body: Json, prompts: Sequence[Prompt], ask: AskBackend) -> int:
        """Of several prompts. In a list, the backend puts special tokens around the first text only."""
        texts = [each.value for each in prompts if isinstance(each.value, str)]
        if 1 < len(texts) == len(prompts):
            return await count_tokens(texts, ask) + (len(texts) - 1) * await count_tokens("", ask)
        return sum([await self.count(body, each, ask) for each in prompts])

    def for_backend(self, body: Json) -> Json:
        """The request in a form whose answer says all that the gateway needs."""
        return body

    def shortened(self, body: Json, turns: int) -> Json | None:
        """A copy without its oldest `turns` turns, or None if the last turn would go too."""
        return None

    def amended(self, response: bytes, body: Json) -> bytes:
        """A whole response, with what llama-server left undone."""
        return response

    def reported_usage(self, response: bytes) -> Usage | None:
        """What a whole response says that it used. Vectors are large, so it is searched and not parsed."""
        prompt, generated = _PROMPT_TOKENS.findall(response), _GENERATED_TOKENS.findall(response)
        return Usage(int(prompt[-1]), 0, sum(map(int, generated))) if prompt else None


class Generative(Dialect):
    """A route that generates. The backend streams even to a client that does not.

    Only in a stream does llama-server reliably notice a hang-up.
    """

    kind = Kind.CHAT
    # Matches every event that may close the stream or be an error. Others are relayed unread.
    notable: re.Pattern[bytes]
    terminator = b""
    limit_keys: tuple[str, ...] = ("n_predict", "max_completion_tokens", "max_tokens")

    # The request.

    def path_for(self, body: Json) -> str:
        return self.path

    def for_backend(self, body: Json) -> Json:
        return body | {"stream": True}

    def needs_plain(self, body: Json) -> bool:
        """Whether llama-server refuses to stream this request."""
        return False

    def max_tokens(self, body: Json) -> int | None:
        for key in self.limit_keys:
            if (limit := body.get(key)) is not None:
                return limit if limit >= 0 else None
        return None

    @abstractmethod
    def continued(self, body: Json, text: str, reasoning: str = "") -> Json | None:
        """A copy that continues from what has been said, or None if this request cannot be prefilled."""

    # The events.

    @abstractmethod
    def pieces(self, event: Json) -> list[Piece]:
        """What an event adds to the answer; nothing for an empty delta."""

    @abstractmethod
    def is_closing(self, event: Json) -> bool:
        """Whether an event belongs to the ending, which is held back until the answer is verified."""

    @abstractmethod
    def finishes(self, closing: list[Json]) -> dict[int, bool]:
        """For each choice that has ended, whether it was cut."""

    @abstractmethod
    def usage(self, closing: list[Json], choices: int = 1) -> Usage:
        """From this backend's ending. Each prompt has that many choices, and is read once."""

    @abstractmethod
    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        """The closing events as the client gets them: usage made whole, and `cut` choices marked so."""

    @abstractmethod
    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Any:
        """The response to a request that does not stream, from its events and its `ending`."""

    @abstractmethod
    def generated(self, closing: list[Json]) -> dict[int, int]:
        """The tokens of each choice, from a stream's ending."""

    def is_droppable_prose(self, event: Json) -> bool:
        """Whether an event is only text, and the stream stays well-formed without it."""
        return False


def limit_left(body: Json, limit: int) -> int:
    """Of a limit that the config sets. A front that resumes an answer says only how far it got."""
    carried = body.get(CARRIED)
    return max(limit - carried, 1) if type(carried) is int and carried > 0 else limit


async def count_tokens(content: Any, ask: AskBackend, special: bool = True) -> int:
    """Of a text, or of a list of texts and token ids."""
    if isinstance(content, list) and not any(isinstance(part, str) for part in content):
        return len(content)
    body = {"content": content, "add_special": special, "parse_special": special}
    return len((await ask("/tokenize", body))["tokens"])
