"""Spells the documents of a rerank request in the tokens that have BERT's type for a document."""

from itertools import takewhile

import orjson

from gateway.core.token_types import DOCUMENT_END, document_word
from gateway.dialects.base import AskBackend

_BETWEEN = -1  # /tokenize passes a number through, so one request serves all documents


async def with_typed_documents(payload: bytes, ask: AskBackend) -> bytes:
    body = orjson.loads(payload)
    content = [part for text in body["documents"] for part in (text, _BETWEEN)]
    tokens = iter((await ask("/tokenize", {"content": content, "parse_special": False}))["tokens"])
    words = (map(document_word, takewhile(_BETWEEN.__ne__, tokens)) for _ in body["documents"])
    return orjson.dumps(body | {"documents": [" ".join([*each, DOCUMENT_END]) for each in words]})
