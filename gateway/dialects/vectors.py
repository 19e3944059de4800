"""Embeddings and reranking."""

import base64
import math
from array import array
from collections.abc import Sequence
from typing import Any

import orjson

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.dialects import prompts
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend, Dialect, Prompt, Reading, count_tokens
from gateway.dialects.fields import optional, required
from gateway.dialects.framing import LLAMA


class Embeddings(Dialect):
    api = "embeddings"
    path = "/v1/embeddings"
    kind = Kind.EMBEDDING
    token_advice = (
        "Send text instead; in LangChain's OpenAIEmbeddings, set `check_embedding_ctx_length=False`"
    )

    def read(self, body: Json) -> Reading:
        if optional(body, "encoding_format", str) is None:
            body = without(body, "encoding_format")  # llama-server answers a null with a 500
        elif body["encoding_format"] not in ("float", "base64"):
            raise invalid("`encoding_format` must be float or base64", "encoding_format")
        if (dimensions := optional(body, "dimensions", int)) is not None and dimensions < 1:
            raise invalid("`dimensions` must be positive", "dimensions")
        key = "content" if "content" in body and "input" not in body else "input"
        found, media = prompts.read_prompts(body.get(key), key)
        return Reading(body, prompts=found, token_ids=prompts.token_ids(found), media=media, slots=len(found))

    def amended(self, response: bytes, body: Json) -> bytes:
        """llama-server ignores `dimensions`."""
        if not body.get("dimensions") or not response.startswith(b"{"):
            return response
        answer = orjson.loads(response)
        for item in answer["data"]:
            packed = isinstance(item["embedding"], str)
            vector = array("f", base64.b64decode(item["embedding"])) if packed else item["embedding"]
            short = shortened_vector(vector, body["dimensions"])
            item["embedding"] = base64.b64encode(array("f", short)).decode() if packed else short
        return orjson.dumps(answer)


class NativeEmbeddings(Embeddings):
    """llama.cpp's own shape, the only one for a model that gives a vector for each token."""

    path = "/embeddings"
    framing = LLAMA


def shortened_vector(vector: Sequence[float], dimensions: int) -> list[float]:
    """Its first `dimensions` values, as a unit vector."""
    if dimensions > len(vector):
        raise invalid(f"`dimensions` must be at most {len(vector)} for this model", "dimensions")
    length = math.hypot(*vector[:dimensions]) or 1
    return [value / length for value in vector[:dimensions]]


class Rerank(Dialect):
    api = "rerank"
    path = "/v1/rerank"
    kind = Kind.RERANK

    def read(self, body: Json) -> Reading:
        query = required(body, "query", str)
        key = "texts" if "texts" in body and "documents" not in body else "documents"
        documents: list[Any] = [
            each.get("text") if isinstance(each, dict) else each for each in required(body, key, list)
        ]
        prompts.check_count(documents, key)
        if not documents or not all(type(each) is str for each in documents):
            what = "strings, or objects with a `text`"
            raise invalid(f"`{key}` must be a list of one or more {what}", key)
        optional(body, "return_documents", bool)
        body = without(body, "texts", "documents") | {key: documents}
        if (optional(body, "top_n", int) or 0) < 0:
            raise invalid("`top_n` must not be negative", "top_n")
        if body.get("top_n"):
            body = body | {"top_n": min(body["top_n"], len(documents))}
        around = len(query.encode()) + SPECIAL_TOKENS
        found = [
            Prompt(f"{key}[{at}]", around + len(document.encode()), (query, document))
            for at, document in enumerate(documents)
        ]
        return Reading(body, prompts=found, slots=len(found))

    def for_backend(self, body: Json) -> Json:
        """The answer to `texts` would have no usage."""
        return without(body, "texts") | {"documents": body["texts"]} if "texts" in body else body

    def amended(self, response: bytes, body: Json) -> bytes:
        """llama-server ignores `return_documents`. `texts` get the shape of Text Embeddings Inference."""
        if "texts" in body and response.startswith(b"{"):
            return orjson.dumps(
                [
                    {"index": each["index"], "score": each["relevance_score"]}
                    | ({"text": body["texts"][each["index"]]} if body.get("return_text") else {})
                    for each in orjson.loads(response)["results"]
                ]
            )
        if not (body.get("return_documents") and "documents" in body):
            return response
        answer = orjson.loads(response)
        for result in answer["results"]:
            result["document"] = {"text": body["documents"][result["index"]]}
        return orjson.dumps(answer)

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        """No route shows what a build puts around a query and a document, so a tiny pair measures it."""
        sample = await ask(self.path, {"query": "a", "documents": ["a"]})
        around: int = sample["usage"]["prompt_tokens"] - 2 * await count_tokens("a", ask, special=False)
        return around + sum([await count_tokens(text, ask, special=False) for text in prompt.value])
