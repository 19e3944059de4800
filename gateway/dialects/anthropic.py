"""Anthropic's Messages API, and its token count."""

import re
from collections.abc import Iterable

from gateway.core.capabilities import Feature
from gateway.core.edits import without_nulls
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Kind
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects import anthropic_history as history
from gateway.dialects import conversation
from gateway.dialects.answer import Carried, Channel, Piece
from gateway.dialects.anthropic_blocks import DELTAS, Blocks, whole_message
from gateway.dialects.base import AskBackend, Dialect, Prompt, Reading
from gateway.dialects.constraints import Constraints
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.framing import ANTHROPIC
from gateway.dialects.lookups import check_size
from gateway.dialects.typed import TypedStream

_CHANNELS = {"text": Channel.TEXT, "thinking": Channel.REASONING, "tool_use": Channel.ARGUMENTS}


class Messages(TypedStream):
    api = "messages"
    path = "/v1/messages"
    framing = ANTHROPIC
    needs = frozenset({Feature.MESSAGES})
    opening_events = 3
    default_limit = 4096
    notable = re.compile(rb'_stop"|message_delta|signature_delta|event: error|error"?:')
    limit_keys = ("max_tokens",)
    stop_key = "stop_sequences"
    function_types = (None, "custom")

    def read(self, body: Json) -> Reading:
        body = without_nulls(body)  # llama-server's converter tests only for presence
        _refuse_output_constraints(body)
        messages, media = history.read(objects(body, "messages"))
        if not messages:
            raise invalid("`messages` must hold at least one message", "messages")
        body, found = self._read_tools(body | {"messages": messages})
        optional(optional(body, "thinking", dict) or {}, "budget_tokens", int, "thinking.budget_tokens")
        head = [body.get("tools"), history.system_text(body), optional(body, "chat_template_kwargs", dict)]
        prompt, parts = conversation.read_history("messages", head, messages)
        prefill = history.text(messages[-1]) if messages[-1]["role"] == "assistant" else ""
        return Reading(body, found, [prompt], parts, media=media, prefill=prefill, slots=1)

    def _read_tools(self, body: Json) -> tuple[Json, Constraints]:
        choice = optional(body, "tool_choice", dict) or {"type": "auto"}
        kind, only = choice.get("type"), None
        if kind == "tool":
            only = [required(choice, "name", str, "tool_choice.name")]
        elif kind == "none":
            only = []  # llama-server reads it as "auto"
        elif kind not in ("auto", "any"):
            raise invalid("`tool_choice.type` must be auto, any, tool or none", "tool_choice.type")
        body, sites = self._offer(body, "input_schema", strict=False, only=only)
        return body, Constraints(tools=sites, may_call=bool(sites), must_call=kind in ("any", "tool"))

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        return int((await ask(CountTokens.path, body | {"stream": False}))["input_tokens"])

    def shortened(self, body: Json, turns: int) -> Json | None:
        messages = conversation.without_oldest(body["messages"], turns, history.starts_turn)
        return body | {"messages": messages} if messages else None

    def continued(self, body: Json, text: str) -> Json | None:
        *earlier, last = body["messages"]
        if last["role"] != "assistant":
            earlier, last = body["messages"], {"role": "assistant", "content": ""}
        elif any(block.get("type") != "text" for block in history.blocks(last)):
            return None
        return body | {"messages": [*earlier, last | {"content": history.text(last) + text}]}

    def pieces(self, event: Json) -> list[Piece]:
        if (block := event.get("content_block")) and block.get("type") == "tool_use":
            return [Piece(Channel.CALL, block["name"], id=block["id"])]
        delta = event.get("delta") or {}
        kind, key = DELTAS.get(delta.get("type", ""), ("", ""))
        return [Piece(_CHANNELS[kind], delta[key])] if delta.get(key) else []

    def is_closing(self, event: Json) -> bool:
        signs = (event.get("delta") or {}).get("type") == "signature_delta"
        return signs or event.get("type") in ("content_block_stop", "message_delta", "message_stop")

    def is_droppable_prose(self, event: Json) -> bool:
        return (event.get("delta") or {}).get("type") == "text_delta"

    def finishes(self, closing: list[Json], body: Json, n_ctx: int) -> dict[int, bool]:
        if not closing or closing[-1].get("type") != "message_stop":
            return {}
        return {0: any(event["delta"]["stop_reason"] == "max_tokens" for event in _verdicts(closing))}

    def usage(self, first: Json, closing: list[Json]) -> Usage:
        counts = (first.get("message") or {}).get("usage") or {}
        for event in _verdicts(closing):
            counts = counts | event["usage"]
        cached = counts.get("cache_read_input_tokens", 0)
        return Usage(counts.get("input_tokens", 0) + cached, cached, counts.get("output_tokens", 0))

    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        for event in _verdicts(closing):
            delta = event["delta"]
            event["usage"]["output_tokens"] += carried.generated
            if 0 in cut:
                delta["stop_reason"] = "max_tokens"
            elif delta["stop_reason"] == "end_turn" and delta["stop_sequence"] in body.get(self.stop_key, ()):
                delta["stop_reason"] = "stop_sequence"
            if delta["stop_reason"] != "stop_sequence":
                delta["stop_sequence"] = None  # a template has stop strings of its own
        return closing

    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Json:
        blocks = Blocks(body)
        return whole_message(mended for event in (*events, *closing) for mended in blocks.take(event))

    def mender(self, body: Json) -> Blocks:
        return Blocks(body)


class CountTokens(Dialect):
    """The backend compiles tools' schemas while it counts, so they are checked here too."""

    api = "count_tokens"
    path = "/v1/messages/count_tokens"
    kind = Kind.CHAT
    framing = ANTHROPIC
    needs = Messages.needs

    def read(self, body: Json) -> Reading:
        check_size([body.get("system"), body.get("messages")], "messages")
        return Messages().read(body)._replace(prompts=(), parts=(), slots=0)


def _verdicts(closing: list[Json]) -> list[Json]:
    return [event for event in closing if event.get("type") == "message_delta"]


def _refuse_output_constraints(body: Json) -> None:
    """llama-server drops all of these on this route, and would answer in free text."""
    spellings = {"output_config.format": (optional(body, "output_config", dict) or {}).get("format")}
    spellings |= {
        key: body.get(key) for key in ("output_format", "response_format", "json_schema", "grammar")
    }
    for param, value in spellings.items():
        if value not in (None, "", {"type": "text"}):
            message = (
                f"llama.cpp cannot put `{param}` in force on /v1/messages; force a tool with that schema "
                "through `tool_choice`, or use /v1/chat/completions or /v1/responses"
            )
            raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, message, param=param)
