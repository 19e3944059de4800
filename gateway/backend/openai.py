"""A server of OpenAI's API as a backend. It shows no health and no progress, only its list of models."""

import contextlib
from dataclasses import dataclass, field

import orjson
from cachetools import LRUCache

from gateway.backend.backend import ANSWER_SECONDS, Backend
from gateway.backend.http import Endpoint, Stalled, TransportError
from gateway.core.capabilities import Capabilities
from gateway.core.model import Kind
from gateway.core.template_traits import TemplateTraits
from gateway.core.types import Json

SLOTS = 64  # such servers batch or queue by themselves, so few would leave them idle
SIGNATURE_BYTES = 16 * 2**20
# Its template cannot be probed, so a history takes the form that the strictest ones accept.
_EDITS = frozenset({"developer-as-system", "system-merged", "late-system-as-user", "stray-results-as-text"})
_TRAITS = TemplateTraits(edits=_EDITS, edits_with_tools=_EDITS, continues_text=False)
_OF_OLLAMA: Json = {"owned_by": "ollama"}


@dataclass(slots=True)
class Spelling:
    """A server's own names for what servers name differently, as far as it has shown them."""

    template_arguments: bool = False  # it takes `chat_template_kwargs`
    is_ollama: bool = False  # which passes over what it does not know, and says nothing
    limit: str = "max_tokens"
    thought: str = ""  # until it has sent one, it gets none back
    takes_thoughts: bool = True  # some send them, and refuse them in a history
    # Gemini's `extra_content`, by key and call. It wants that back, and only chat's clients can return it.
    signatures: LRUCache[tuple[str, str], bytes] = field(
        default_factory=lambda: LRUCache(SIGNATURE_BYTES, len)
    )


class OpenAIBackend(Backend):
    def __init__(
        self, endpoint: Endpoint, listed: Json, context: int | None, slots: int | None, kind: Kind | None
    ) -> None:
        sizes = (context, *map(listed.get, ("max_model_len", "context_length", "context_window")))
        n_ctx = next((each for each in sizes if isinstance(each, int)), 0)
        super().__init__(endpoint, Capabilities(n_ctx, slots or SLOTS, traits=_TRAITS, llama_cpp=False), kind)
        self.spelling = Spelling("max_model_len" in listed, listed is _OF_OLLAMA)  # the first: vLLM, SGLang

    def headers(self, request_id: str, sender: object) -> dict[str, str]:
        return {"X-Request-Id": request_id, "User-Agent": "llama-gateway"}

    def last_worked(self, patience: float) -> float:
        return 0

    async def wind_down(self, patience: float) -> TransportError | None:
        return None


async def listing(endpoint: Endpoint, model: str) -> Json:
    """What the server lists about a model, which may be nothing. Raises TransportError if it is not there."""
    with contextlib.suppress(Stalled, ValueError, LookupError, TypeError, AttributeError):
        response = await endpoint.fetch("GET", "/models", seconds=ANSWER_SECONDS)
        models = orjson.loads(response.body)["data"]
        if models and all(map(_is_ollamas, models)):
            return _OF_OLLAMA
        return next((each for each in models if each["id"] == model), {})
    return {}


def _is_ollamas(listed: Json) -> bool:
    """Ollama lists each model with its tag, and its namespace as the owner."""
    *_, namespace, name = f"library/{listed['id']}".split("/")
    return ":" in name and listed.get("owned_by") == namespace
