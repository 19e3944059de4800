"""Embeddings and reranking."""

from gateway.core.errors import invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.dialects import prompts
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend, Dialect, Prompt, Reading, count_tokens
from gateway.dialects.fields import optional, required


class Embeddings(Dialect):
    api = "embeddings"
    path = "/v1/embeddings"
    kind = Kind.EMBEDDING

    def read(self, body: Json) -> Reading:
        if optional(body, "encoding_format", str) is None:
            body.pop("encoding_format", None)  # llama-server answers a null with a 500
        elif body["encoding_format"] not in ("float", "base64"):
            raise invalid("`encoding_format` must be float or base64", "encoding_format")
        key = "content" if "content" in body and "input" not in body else "input"
        found, media = prompts.read_prompts(body.get(key), key)
        return Reading(prompts=found, token_ids=prompts.token_ids(found), media=media, slots=len(found))


class Rerank(Dialect):
    api = "rerank"
    path = "/v1/rerank"
    kind = Kind.RERANK

    def read(self, body: Json) -> Reading:
        query = required(body, "query", str)
        key = "texts" if "texts" in body and "documents" not in body else "documents"
        documents = required(body, key, list)
        if not 0 < len(documents) <= prompts.MAX_INPUTS or not all(type(each) is str for each in documents):
            raise invalid(f"`{key}` must be a list of 1 to {prompts.MAX_INPUTS} strings", key)
        if (optional(body, "top_n", int) or 0) < 0:
            raise invalid("`top_n` must not be negative", "top_n")
        if body.get("top_n"):
            body["top_n"] = min(body["top_n"], len(documents))
        around = len(query.encode()) + SPECIAL_TOKENS
        found = [
            Prompt(f"{key}[{at}]", (query, document), around + len(document.encode()))
            for at, document in enumerate(documents)
        ]
        return Reading(prompts=found, slots=len(found))

    async def count(self, prompt: Prompt, ask: AskBackend) -> int:
        """No route shows what a build puts around a query and a document, so a tiny pair measures it."""
        sample = await ask(self.path, {"query": "a", "documents": ["a"]})
        around: int = sample["usage"]["prompt_tokens"] - 2 * await count_tokens("a", ask, special=False)
        return around + sum([await count_tokens(text, ask, special=False) for text in prompt.value])
