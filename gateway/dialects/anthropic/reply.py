"""An answer as an Anthropic message, or as the events of one."""

import secrets
from collections.abc import Iterator

from gateway.core.types import Json
from gateway.dialects.answer import Channel, ToolCall
from gateway.dialects.translation import ReplyTranslator

_BLOCKS = {Channel.REASONING: "thinking", Channel.TEXT: "text"}


class MessageReply(ReplyTranslator):
    def __init__(self, one_call: bool = False) -> None:
        super().__init__()
        self._one_call = one_call  # which llama-server does not enforce in every format
        self._id = f"msg_{secrets.token_hex(16)}"
        self._index = -1  # of the latest block
        self._open: str | None = None  # its type, until it stops
        self._blocks: dict[int, int] = {}  # the index of each call's block

    def _add(self, channel: Channel, text: str) -> Iterator[Json]:
        kind = _BLOCKS[channel]
        if kind != self._open:
            yield from self._start({"type": kind, kind: ""})
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _add_arguments(self, index: int, text: str) -> Iterator[Json]:
        if index not in self._blocks:
            if self._one_call and self._blocks:
                return
            yield from self._start(_tool_use(self._calls[index], {}))
            self._blocks[index] = self._index
        if text:
            delta = {"type": "input_json_delta", "partial_json": text}
            yield self._delta(delta) | {"index": self._blocks[index]}

    def _close(self) -> Iterator[Json]:
        if not (self.cut and self._open == "tool_use" and len(self._blocks) == len(self._calls)):
            yield from self._stop()
        yield {"type": "message_delta", "delta": self._why(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        blocks: list[Json] = []
        if thinking := "".join(self._texts[Channel.REASONING]):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
        if text := "".join(self._texts[Channel.TEXT]):
            blocks.append({"type": "text", "text": text})
        blocks += [_tool_use(self._calls[index], self._calls[index].parsed) for index in self._blocks]
        return self._message() | {"content": blocks} | self._why()

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _stop(self) -> Iterator[Json]:
        """What must come before the next block, or before the end."""
        if self._index < 0:
            message = self._message()
            message["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": message}
            return
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": ""})
        yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": self._head.get("model"),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._counts(),
        }

    def _why(self) -> Json:
        sequence = None if self.cut else self._finish.get("stop_sequence")
        natural = "tool_use" if self._calls else "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": "max_tokens" if self.cut else natural, "stop_sequence": sequence}

    def _counts(self) -> Json:
        prompt, cached, made, *_ = self._usage
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": made}


def _tool_use(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
