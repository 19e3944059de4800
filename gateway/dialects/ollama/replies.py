"""Turns a backend's answer into Ollama's: lines of JSON as its events come, or one object."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.answer import ToolCall, ToolCalls
from gateway.dialects.translation import decoded_events

_LINE = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
_NOTHING: Json = {}
# A lone event with a chat's next token, exactly as llama-server writes it. Any other is parsed.
_TOKEN = re.compile(
    rb'data: \{"choices":\[\{"finish_reason":null,"index":0,"delta":'
    rb'\{"(content|reasoning_content)":("(?:[^"\\\n]++|\\.)++")\}\}\].*+\n\n'
)


def line(value: Json) -> bytes:
    return orjson.dumps(value, option=_LINE)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class OllamaReply:
    """One answer of /api/chat or /api/generate. Tool calls wait for the end, where they are verified."""

    def __init__(self, model: str, chat: bool, top_logprobs: int = 0, grammar: bool = False) -> None:
        self._model = model
        self._chat, self._top_logprobs, self._grammar = chat, top_logprobs, grammar
        self._calls = ToolCalls()
        self._timings: Json = {}
        self._cut = False
        self._created = datetime.now(UTC)
        self._around = {
            b"content": _around(self._said({"content": ...})),
            b"reasoning_content": _around(self._said({"content": "", "thinking": ...})),
        }

    def relay(self, send: Callable[[bytes], None], events: bytes) -> None:
        """Sends the lines for some whole events.

        Parsing each token would add half to its cost, so its JSON string is copied into a ready-made line.
        """
        if token := _TOKEN.fullmatch(events):
            channel, text = token.groups()
            if not text.isascii():
                text = text.decode(errors="replace").encode()  # a stray byte from the model
            send(text.join(self._around[channel]))
        elif lines := [line(said) for event in decoded_events(events) if (said := self._take(event))]:
            send(b"".join(lines))

    def ending(self, usage: Usage, spent: Json) -> bytes:
        """The last lines of a stream. Some clients read nothing but counts from the very last."""
        last = line(self.done(self._reason) | self._counts(usage) | spent)
        if calls := self._whole_calls():
            return line(self._said({"content": "", "tool_calls": calls})) + last
        return last

    def whole(self, response: bytes, usage: Usage, spent: Json) -> Json:
        answer = self._take(orjson.loads(response)) or self._said({"content": ""})
        if calls := self._whole_calls():
            answer["message"]["tool_calls"] = calls
        return answer | {"done": True, "done_reason": self._reason} | self._counts(usage) | spent

    def done(self, reason: str) -> Json:
        return self._said({"content": ""}) | {"done": True, "done_reason": reason}

    @property
    def _reason(self) -> str:
        return "length" if self._cut else "stop"

    def _take(self, event: Json) -> Json | None:
        """Notes what belongs to the ending, and returns what the event says now."""
        if "timings" in event:
            self._timings = event["timings"]
        if choices := event.get("choices"):
            choice = choices[0]
            delta = choice.get("delta") or choice.get("message") or _NOTHING
            text = delta.get("content") or choice.get("text")
            probabilities = (choice.get("logprobs") or _NOTHING).get("content")
            self._cut = self._cut or choice.get("finish_reason") == "length"
            for at, call in enumerate(delta.get("tool_calls") or ()):
                self._calls.add(call, at)
        else:
            delta, text, probabilities = _NOTHING, event.get("content"), event.get("completion_probabilities")
            # /infill does not say whether a stop string left a grammar unfinished, so assume that it did.
            stop = event.get("stop_type")
            self._cut = self._cut or stop == "limit" or (stop == "word" and self._grammar)
        if thinking := delta.get("reasoning_content"):
            said = self._said({"content": text or "", "thinking": thinking})
        elif text or probabilities:
            said = self._said({"content": text or ""})
        else:
            return None
        if probabilities:
            said["logprobs"] = [self._logprob(entry) for entry in probabilities]
        return said

    def _said(self, message: Json) -> Json:
        if self._chat:
            fields = {"message": {"role": "assistant"} | message}
        else:
            fields = {"response": message.pop("content")} | message
        return {"model": self._model, "created_at": self._created, **fields, "done": False}

    def _logprob(self, entry: Json) -> Json:
        token, *others = (
            {key: each.get(key) for key in ("token", "logprob", "bytes")}
            for each in (entry, *entry.get("top_logprobs", ())[: self._top_logprobs])
        )
        return token | {"top_logprobs": others} if others else token

    def _counts(self, usage: Usage) -> Json:
        return {
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": nanoseconds(self._timings.get("prompt_ms", 0) / 1000),
            "eval_count": usage.generated,
            "eval_duration": nanoseconds(self._timings.get("predicted_ms", 0) / 1000),
        }

    def _whole_calls(self) -> list[Json]:
        """Arguments are an object here, so there is no way to send the call that was cut."""
        calls = list(self._calls.values())
        return [_as_ollama(at, call) for at, call in enumerate(calls[:-1] if self._cut else calls)]


def _around(said: Json) -> list[bytes]:
    """The line before and after its `...`. JSON escapes a NUL, so no other can be in it."""
    return orjson.dumps(said, default=lambda _: orjson.Fragment(b"\0"), option=_LINE).split(b"\0")


def _as_ollama(index: int, call: ToolCall) -> Json:
    with suppress(orjson.JSONDecodeError):
        if isinstance(arguments := orjson.loads(call.arguments or "{}"), dict):
            return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
    message = "the arguments of a tool call are not a JSON object"
    raise GatewayError(Code.OUTPUT_VIOLATES_SCHEMA, message, param="tools")
