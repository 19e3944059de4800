"""Checks the embeddings and rankings of a server of OpenAI's API, and restates them as llama-server's."""

import contextlib
import re

import orjson

from gateway.core.edits import without
from gateway.core.usage import Usage
from gateway.dialects.vectors import Rerank
from gateway.request.openai.errors import error_in, failed, translated
from gateway.request.stages import Admitted

# Vectors are large, so they are searched and not parsed.
_LIST = re.compile(rb'"(data|results)"\s*:\s*\[')
_VECTOR = re.compile(rb'"embedding"\s*:')
_TOKENS = re.compile(rb'"(?:prompt|total|input)_tokens"\s*:\s*(\d{1,12})')


def restated(answer: bytes, request: Admitted) -> bytes:
    """Counts the tokens that it reports, under any name. Raises unless it answers the request's inputs."""
    if tokens := max(map(int, _TOKENS.findall(answer)), default=0):
        request.observation.used(Usage(tokens))
    if not _LIST.search(answer):
        raise translated(error_in(answer), 200, request)
    if isinstance(request.dialect, Rerank):
        return _ranking(answer, request)
    if (found := len(_VECTOR.findall(answer))) != (inputs := len(request.reading.prompts)):
        raise failed(request, f"sent {found} vectors for {inputs} inputs")
    return answer.lstrip()


def _ranking(answer: bytes, request: Admitted) -> bytes:
    """Some servers have the results under `data`."""
    documents = range(len(request.reading.prompts))
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        said = orjson.loads(answer)
        results = said.get("results") or said["data"]
        places = [(each["index"], each["relevance_score"]) for each in results]
        if places and all(at in documents and isinstance(score, int | float) for at, score in places):
            return orjson.dumps(without(said, "data") | {"results": results})
    raise failed(request, "sent something other than a ranking of the documents")
