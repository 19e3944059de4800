"""How many tokens an image takes. No route says, but the refusal of a long prompt gives its count."""

import hashlib

import orjson
from cachetools import LRUCache

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.dialects.base import AskBackend
from gateway.dialects.chat import Chat
from gateway.dialects.conversation import count_chat, without_media
from gateway.dialects.translation import text_part

REMEMBERED = 4096  # each turn of a conversation brings its images again


class ImageCounts:
    def __init__(self) -> None:
        self._tokens: LRUCache[tuple[str, bytes], int] = LRUCache(REMEMBERED)

    async def count(self, part: Json, identity: str, overflows_at: int, ask: AskBackend) -> int:
        """The backend decodes and measures the image, and refuses the prompt before it looks at it."""
        key = identity, hashlib.sha256(orjson.dumps(part)).digest()
        if (tokens := self._tokens.get(key)) is not None:
            return tokens
        messages = [{"role": "user", "content": [part, text_part("a " * overflows_at)]}]
        try:
            total = (await ask(Chat.path, {"messages": messages, "max_tokens": 1}))["usage"]["prompt_tokens"]
        except GatewayError as error:
            if error.code is not Code.CONTEXT_LENGTH_EXCEEDED:
                raise
            total = error.details.get("n_prompt_tokens") or 0
        text = await count_chat({"messages": without_media(messages)}, ask)
        self._tokens[key] = max(total - text, 0)
        return self._tokens[key]
