"""Restates the stream of a server of OpenAI's API as llama-server would have sent it. Pure."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import orjson

from gateway.backend.openai import SIGNATURE_BYTES, Spelling
from gateway.core.errors import Code, GatewayError, answer_too_large, invalid
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects.translation import tool_call
from gateway.request.openai.errors import failed, translated
from gateway.request.stages import Admitted
from gateway.wire import sse

BYTES_PER_TOKEN = 4
_FINISHES = dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "end_turn", "stop_sequence"), "stop")
_FINISHES |= dict.fromkeys(("length", "max_tokens", "model_length"), "length")
_FILTERS = ("content_filter", "safety", "sensitive", "refusal", "recitation", "prohibited_content")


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
        self.reported: Json = {}
        self.closing: list[Json] = []
        self.heard = 0.0
        asked = request.reading.body
        self._timed = asked.get("timings_per_token") or asked.get("stop_sequences")  # counts are needed early

    def feed(self, data: bytes) -> None:
        self._left -= len(data)
        if self._left < 0:
            raise answer_too_large()
        for raw in sse.split(self._framer.feed(data)):
            self._done |= raw.split() == [b"data:", b"[DONE]"]
            try:
                if event := sse.decode(raw):
                    self.heard = time.monotonic()
                    self._take(event)
            except (ValueError, TypeError, AttributeError):
                raise failed(self._request, "sent something other than an answer") from None

    def end(self, limit: int | None) -> None:
        """Raises unless the server has shown that the answer is over: by a finish, or by usage and [DONE]."""
        self.feed(sse.END)
        wanted, finishes = self._request.reading.slots, self._finishes
        if not finishes and self._done and self.reported and wanted == 1:
            finishes[0] = "length" if limit and self.usage().generated >= limit else "stop"
        if finishes.keys() != set(range(wanted)):
            if finishes and self._done and wanted > 1:
                raise invalid(f"the server of '{self._request.offer.name}' does not honour `n`", "n")
            raise failed(self._request, "ended its answer without saying that it was finished")
        for finish in set(finishes.values()) - _FINISHES.keys():  # the other APIs could not name it
            error = translated(f"the answer was ended by `{finish}`", 500, self._request)
            is_filtered = finish.lower().startswith(
                _FILTERS
            )  # then it is not to be asked again, or elsewhere
            raise GatewayError(Code.GENERATION_FAILED, error.message) if is_filtered else error
        for index, finish in sorted(finishes.items()):
            reason, calls = _FINISHES[finish], self._allowed_calls(index)
            for at, call in enumerate(calls):
                self._send(index, {"tool_calls": [{"index": at} | self._whole(call, reason)]})
            self._send(index, {}, finish_reason="tool_calls" if reason == "stop" and calls else reason)
        self._deliver(sse.encode(self.usage_event()))

    def usage(self) -> Usage:
        """The server's, or else an estimate. Some count reasoning in the total alone."""
        prompt, total = (_count(self.reported, key) for key in ("prompt_tokens", "total_tokens"))
        generated = max(_count(self.reported, "completion_tokens"), total - prompt if prompt else 0)
        cached, prompt = (
            _count(self.reported.get("prompt_tokens_details"), "cached_tokens"),
            prompt or self._prompt,
        )
        return Usage(prompt, min(cached, prompt), generated or self._written // BYTES_PER_TOKEN)

    def usage_event(self) -> Json:
        prompt, cached, generated, *_ = self.usage()
        sums = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        usage = sums | {"prompt_tokens_details": {"cached_tokens": cached}}
        timings = {"cache_n": cached, "prompt_n": prompt - cached, "predicted_n": generated}
        return self._head | {"choices": [], "usage": usage} | ({"timings": timings} if self._timed else {})

    def _allowed_calls(self, index: int) -> list[Json]:
        """A server may ignore `tool_choice` and `parallel_tool_calls`."""
        reading, calls = self._request.reading, self._calls[index]
        if calls and not reading.constraints.may_call:
            raise failed(self._request, "called a tool, though none was allowed", Code.GENERATION_FAILED)
        return calls[:1] if reading.body.get("parallel_tool_calls") is False else calls

    def _whole(self, call: Json, finish: str) -> Json:
        arguments = "".join(call["arguments"]) or ("{}" if finish == "stop" else "")
        whole = tool_call(call["id"] or f"call_{secrets.token_hex(12)}", call["name"], arguments)
        if not (extra := call.get("extra_content")):
            return whole
        if len(kept := orjson.dumps(extra)) < SIGNATURE_BYTES:
            self._spelling.signatures[self._request.sender.identity, str(whole["id"])] = kept
        return whole | {"extra_content": extra}

    def _take(self, event: Json) -> None:
        self.reported = dict(event.get("usage") or self.reported)
        if event.get("error") or event.get("object") == "error":
            raise translated(event, 200, self._request)
        for choice in event.get("choices") or ():
            index, delta = int(choice.get("index") or 0), choice.get("delta") or choice.get("message") or {}
            logprobs = {"logprobs": choice["logprobs"]} if choice.get("logprobs") else {}
            if name := next(filter(delta.get, ("reasoning_content", "reasoning")), None):
                self._spelling.thought = name
                self._say(index, "reasoning_content", delta[name], {})
            for key, text in _texts(delta.get("content") or delta.get("refusal") or choice.get("text")):
                self._say(index, key, text, logprobs)
            for call in delta.get("tool_calls") or ():
                self._add_call(index, call)
            if finish := choice.get("finish_reason"):
                self._finishes[index] = str(finish)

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
        call["extra_content"] = delta.get("extra_content") or call.get("extra_content")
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
        if self._timed:
            event["timings"] = {"prompt_n": self._prompt, "predicted_n": self._written // BYTES_PER_TOKEN}
        self._deliver(sse.encode(event))


def _texts(content: str | list[Json] | None, key: str = "content") -> Iterator[tuple[str, str]]:
    """Each text, and the field that it belongs in. Mistral sends a list of parts, which may be thoughts."""
    if isinstance(content, list):
        for part in content:
            yield from _texts(part.get("thinking"), "reasoning_content")
            yield from _texts(part.get("text"), key)
    elif content:
        yield key, content


def _count(report: object, key: str) -> int:
    return max(report[key], 0) if isinstance(report, dict) and isinstance(report.get(key), int) else 0
