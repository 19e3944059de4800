"""Embeddings and reranking."""

import base64
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.dialects import prompts
from gateway.dialects.base import SPECIAL_TOKENS, AskBackend, Dialect, Prompt, Reading, count_tokens
from gateway.dialects.fields import check_most, one_of, optional, required, wrong
from gateway.dialects.framing import LLAMA

UNCUT = "uncut_documents"  # in a body whose documents were cut: those to send back
_COUNTS = ("truncate_prompt_tokens", "max_tokens_per_query", "max_tokens_per_doc", "max_chunks_per_doc")
_WORDS = {
    "truncate": ("true", "false", "start", "end", "none"),
    "truncation_side": ("left", "right"),
    "truncation_direction": ("left", "right"),
}


class Cut(NamedTuple):
    """How a request lets its inputs be cut. They are then cut to the context too; 0 sets no other limit."""

    total: int  # tokens of an input, or of a query with a document
    query: int
    document: int
    keeps_end: bool

    @classmethod
    def asked_by(cls, body: Json) -> "Cut | None":
        """From the options of vLLM, Cohere and Text Embeddings Inference."""
        counts = [optional(body, key, int) or 0 for key in _COUNTS]
        for key, count, least in zip(_COUNTS, counts, (-1, 0, 0, 0), strict=True):
            if count < least:
                raise invalid(f"`{key}` must be at least {least}", key)
        words = {key: str(body[key]).lower() for key in _WORDS if body.get(key) is not None}
        for key in words:
            one_of(words, key, _WORDS[key])
        if not any(counts) and words.get("truncate") in (None, "false", "none"):
            return None
        return cls(max(counts[0], 0), counts[1], counts[2], not {"start", "left"}.isdisjoint(words.values()))


class Embeddings(Dialect):
    api = "embeddings"
    path = "/v1/embeddings"
    kind = Kind.EMBEDDING
    token_advice = (
        "Send text instead; in LangChain's OpenAIEmbeddings, set `check_embedding_ctx_length=False`"
    )

    def read(self, body: Json) -> Reading:
        one_of(body, "encoding_format", ("float", "base64"), default="float")
        if body.get("encoding_format") is None:
            body = without(body, "encoding_format")  # llama-server answers a null with a 500
        if (dimensions := optional(body, "dimensions", int)) is not None and dimensions < 1:
            raise invalid("`dimensions` must be positive", "dimensions")
        Cut.asked_by(body)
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
        query, key = required(body, "query", str), documents_key(body)
        given = required(body, key, list)
        documents: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
        check_most(len(documents), prompts.MAX_INPUTS, "inputs", key)
        if not documents or not all(type(each) is str for each in documents):
            raise wrong(key, "must be a list of one or more strings, or objects with a `text`")
        optional(body, "return_documents", bool)
        Cut.asked_by(body)
        body = without(body, "texts", "documents", UNCUT) | {key: documents}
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
        return without(body, "texts", UNCUT) | {"documents": body[documents_key(body)]}

    def amended(self, response: bytes, body: Json) -> bytes:
        """llama-server ignores `return_documents`. `texts` get the shape of Text Embeddings Inference."""
        sent = body.get(UNCUT) or body[documents_key(body)]
        if "texts" in body and response.startswith(b"{"):
            results = orjson.loads(response)["results"]
            ranks = [{"index": each["index"], "score": each["relevance_score"]} for each in results]
            for rank in ranks if body.get("return_text") else ():
                rank["text"] = sent[rank["index"]]
            return orjson.dumps(ranks)
        if not (body.get("return_documents") and "documents" in body):
            return response
        answer = orjson.loads(response)
        for result in answer["results"]:
            result["document"] = {"text": sent[result["index"]]}
        return orjson.dumps(answer)

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        counts = [await count_tokens(text, ask, special=False) for text in prompt.value]
        return sum(counts) + await self.around(ask)

    async def around(self, ask: AskBackend) -> int:
        """No route shows what a build puts around a query and a document, so a tiny pair measures it."""
        sample = await ask(self.path, {"query": "a", "documents": ["a"]})
        return int(sample["usage"]["prompt_tokens"]) - 2 * await count_tokens("a", ask, special=False)


def documents_key(body: Json) -> str:
    return "texts" if "texts" in body and "documents" not in body else "documents"
