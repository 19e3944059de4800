"""Restates the stream of a server of OpenAI's API as llama-server would have sent it. Pure."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable

import orjson

from gateway.backend.openai import Spelling
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.translation import tool_call
from gateway.request.openai.errors import translated
from gateway.request.stages import Admitted
from gateway.wire import sse

BYTES_PER_TOKEN = 4
_FINISHES = dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "end_turn", "stop_sequence"), "stop")
_FINISHES |= dict.fromkeys(("length", "max_tokens", "model_length"), "length")


def estimated_prompt(request: Admitted) -> int:
    """For where the server reports nothing, as after a hang-up."""
    return sum(each.size for each in request.reading.prompts) // BYTES_PER_TOKEN + 1


class Events:
    """Passes text on as it comes. Calls, finishes and the usage follow at the `end`, an event each."""

    prompt_read = False

    def __init__(self, request: Admitted, spelling: Spelling, deliver: Callable[[bytes], None]) -> None:
        self._request, self._spelling, self._deliver = request, spelling, deliver
        self._chat, self._framer = request.dialect.templated, sse.Framer()
        self._head = {"id": f"chatcmpl-{secrets.token_hex(16)}", "created": int(time.time())}
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._head |= {"model": request.model.name, "object": kind}
        self._prompt, self._written, self._left = estimated_prompt(request), 0, request.settings.limits.answer
        self._opened, self._done = set[int](), False
        self._calls: defaultdict[int, list[Json]] = defaultdict(list)  # by choice
        self._latest: dict[tuple[int, object], Json] = {}  # of those, by the index that the server gave
        self._finishes: dict[int, str] = {}
        self._usage: Json = {}
        self.closing: list[Json] = []
        self.heard = 0.0

    def feed(self, data: bytes) -> None:
        self._left -= len(data)
        if self._left < 0:
            raise GatewayError(Code.GENERATION_FAILED, "the answer is larger than `limits.answer`")
        for raw in sse.split(self._framer.feed(data)):
            self._done |= raw.split() == [b"data:", b"[DONE]"]
            try:
                if event := sse.decode(raw):
                    self.heard = time.monotonic()
                    self._take(event)
            except (ValueError, TypeError, AttributeError):
                raise self._failed("sent something other than an answer") from None

    def end(self, limit: int | None) -> None:
        """Raises unless the server has shown that the answer is over: by a finish, or by usage and [DONE]."""
        self.feed(sse.END)
        wanted, finishes = self._request.reading.slots, self._finishes
        if not finishes and self._done and self._usage and wanted == 1:
            finishes[0] = "length" if limit and self._counts()["completion_tokens"] >= limit else "stop"
        if finishes.keys() != set(range(wanted)):
            if finishes and self._done and wanted > 1:
                raise invalid(f"the server of '{self._request.offer.name}' does not honour `n`", "n")
            raise self._failed("ended its answer without saying that it was finished")
        for index, finish in sorted(finishes.items()):
            for at, call in enumerate(self._calls[index]):
                arguments = "".join(call["arguments"]) or ("{}" if finish == "stop" else "")
                whole = tool_call(call["id"] or f"call_{secrets.token_hex(12)}", call["name"], arguments)
                self._send(index, {"tool_calls": [{"index": at} | whole]})
            reason = "tool_calls" if finish == "stop" and self._calls[index] else finish
            self._send(index, {}, finish_reason=reason)
        self._deliver(sse.encode(self._head | {"choices": [], "usage": self._counts()}))

    def _take(self, event: Json) -> None:
        if event.get("error") or event.get("object") == "error":
            raise translated(event, 200, self._request)
        self._usage = dict(event.get("usage") or self._usage)
        for choice in event.get("choices") or ():
            index, delta = int(choice.get("index") or 0), choice.get("delta") or choice.get("message") or {}
            logprobs = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
            if name := next(filter(delta.get, ("reasoning_content", "reasoning")), None):
                self._spelling.thought = name
                self._say(index, "reasoning_content", delta[name], {})
            if text := delta.get("content") or delta.get("refusal") or choice.get("text"):
                self._say(index, "content", text, logprobs)
            for call in delta.get("tool_calls") or ():
                self._add_call(index, call)
            if finish := choice.get("finish_reason"):
                if finish not in _FINISHES:  # a filter or an abort, which the other APIs could not name
                    raise translated(f"the answer was ended by `{finish}`", 500, self._request)
                self._finishes[index] = _FINISHES[finish]

    def _say(self, index: int, key: str, text: str, more: Json) -> None:
        self._written += max(len(text.encode()), BYTES_PER_TOKEN)
        self._send(index, {key: text}, **more)

    def _add_call(self, index: int, delta: Json) -> None:
        """Some servers give every call the same index, or none, and some repeat the name in each piece."""
        function, key = delta.get("function") or {}, (index, delta.get("index"))
        name, arguments, given = function.get("name"), function.get("arguments") or "", delta.get("id")
        call = self._latest.get(key)
        if call is None or (name and (given != call["id"] if given else delta.get("index") is None)):
            call = self._latest[key] = {"id": given, "name": "", "arguments": []}
            self._calls[index].append(call)
        call["name"] = call["name"] or name or ""
        call["arguments"].append(
            arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        )
        self._written += len(call["arguments"][-1])

    def _send(self, index: int, delta: Json, **more: object) -> None:
        if self._chat and index not in self._opened:
            self._opened.add(index)
            self._send(index, {"role": "assistant", "content": None})
        said = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        event = self._head | {"choices": [{"index": index, "finish_reason": None} | said | more]}
        asked = self._request.reading.body
        if asked.get("timings_per_token") or asked.get("stop_sequences"):  # then counts are needed early
            event["timings"] = {"prompt_n": self._prompt, "predicted_n": self._written // BYTES_PER_TOKEN}
        self._deliver(sse.encode(event))

    def _counts(self) -> Json:
        details = self._usage.get("prompt_tokens_details")
        prompt = _count(self._usage, "prompt_tokens") or self._prompt
        generated = _count(self._usage, "completion_tokens") or self._written // BYTES_PER_TOKEN
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return sums | {
            "prompt_tokens_details": {"cached_tokens": min(_count(details, "cached_tokens"), prompt)}
        }

    def _failed(self, how: str) -> GatewayError:
        return GatewayError(Code.BACKEND_FAILED, f"the server of '{self._request.offer.name}' {how}")


def _count(report: object, key: str) -> int:
    return max(report[key], 0) if isinstance(report, dict) and isinstance(report.get(key), int) else 0
