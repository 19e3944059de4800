"""OpenAI's Responses API."""

import re
from collections.abc import Iterable
from typing import Any

from gateway.core.capabilities import Feature
from gateway.core.edits import without, without_nulls
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.core.usage import Usage
from gateway.dialects import constraints, conversation
from gateway.dialects import responses_input as history
from gateway.dialects.answer import Carried, Channel, Piece
from gateway.dialects.base import AskBackend, Prompt, Reading
from gateway.dialects.choices import count_choices
from gateway.dialects.constraints import Constraints, Site
from gateway.dialects.fields import objects, optional, required
from gateway.dialects.framing import RESPONSES
from gateway.dialects.responses_output import DELTAS, TERMINAL, Output
from gateway.dialects.typed import TypedStream

_CHANNELS = {"message": Channel.TEXT, "reasoning": Channel.REASONING, "function_call": Channel.ARGUMENTS}
_STATELESS = "the gateway stores nothing; send the whole conversation in `input`"
_UNSEEN_CUT = "on this route llama.cpp does not say when it cut an answer; use `max_output_tokens`"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": _STATELESS,
    "background": "the gateway stores nothing; wait for the response or stream it",
    "t_max_predict_ms": _UNSEEN_CUT,
    "n_indent": _UNSEEN_CUT,
}


class Responses(TypedStream):
    api = "responses"
    path = "/v1/responses"
    framing = RESPONSES
    needs = frozenset({Feature.RESPONSES, Feature.TEXT_PARTS})
    opening_events = 5
    notable = re.compile(rb'\.done"|response\.(?:completed|incomplete)|event: error|error"?:')
    limit_keys = ("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens")
    function_types = ("function",)

    def read(self, body: Json) -> Reading:
        body = without_nulls(body)  # llama-server's converter tests only for presence
        for param, reason in _REFUSED.items():
            if body.get(param):
                raise invalid(f"`{param}` cannot be used: {reason}", param)
        if count_choices(body) > 1:
            raise invalid("a response has one answer; for `n`, use /v1/chat/completions", "n")
        items, media = history.read(body)
        body, found = self._read_constraints(body | {"input": items})
        prefill = history.prefill(items)
        constraints.check_prefill(prefill, found)
        head = [body.get("tools"), body.get("response_format"), optional(body, "instructions", str)]
        head.append(optional(body, "chat_template_kwargs", dict))
        prompt, parts = conversation.read_history("input", head, items)
        return Reading(body, found, [prompt], parts, media=media, prefill=prefill, slots=1)

    def _read_constraints(self, body: Json) -> tuple[Json, Constraints]:
        choice, only = _read_tool_choice(body)
        body, sites = self._offer(body, "parameters", strict=True, only=only)
        if "tool_choice" in body:
            body = body | {"tool_choice": choice}
        grammar = constraints.find_grammar(body)
        body, output = _with_schema(body)
        return body, Constraints(
            grammar, output, sites, bool(sites) and choice != "none", choice == "required"
        )

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        return await conversation.count_chat(history.as_chat(body), ask)

    def shortened(self, body: Json, turns: int) -> Json | None:
        items = conversation.without_oldest(body["input"], turns, lambda item: item.get("role") == "user")
        return body | {"input": items} if items else None

    def continued(self, body: Json, text: str) -> Json | None:
        """llama-server joins the assistant's items at the end into one message."""
        if any(item["type"] != "message" for item in history.last_words(body["input"])):
            return None
        return body | {"input": [*body["input"], {"type": "message", "role": "assistant", "content": text}]}

    def pieces(self, event: Json) -> list[Piece]:
        kind = event.get("type", "")
        if kind == "response.output_item.added" and event["item"]["type"] == "function_call":
            return [Piece(Channel.CALL, event["item"]["name"])]
        return [Piece(_CHANNELS[DELTAS[kind]], event["delta"])] if kind in DELTAS and event["delta"] else []

    def is_closing(self, event: Json) -> bool:
        kind: str = event.get("type", "")
        return kind in TERMINAL or kind.endswith(".done")

    def is_droppable_prose(self, event: Json) -> bool:
        return event.get("type") == "response.output_text.delta"

    def finishes(self, closing: list[Json], body: Json, n_ctx: int) -> dict[int, bool]:
        """llama-server says "completed" even of a cut answer. Only the counts tell, and only here.

        So this also notes the cut in the response, unless a node has judged it already.
        """
        response = _response(closing)
        if not response:
            return {}
        if "incomplete_details" not in response:
            usage, limit = self.usage({}, closing), self.max_tokens(body)
            if (
                limit is not None and usage.generated >= limit
            ) or 0 < n_ctx <= usage.prompt + usage.generated:
                response["status"] = "incomplete"
        return {0: response["status"] == "incomplete"}

    def usage(self, first: Json, closing: list[Json]) -> Usage:
        counts = _response(closing).get("usage") or {}
        cached = (counts.get("input_tokens_details") or {}).get("cached_tokens", 0)
        return Usage(counts.get("input_tokens", 0), cached, counts.get("output_tokens", 0))

    def ending(self, closing: list[Json], body: Json, carried: Carried, cut: Iterable[int]) -> list[Json]:
        """Only the last event: `Output` closes the items from what the client has had."""
        response = _response(closing)
        if carried.text:
            usage = self.usage({}, closing)
            prompt, generated = max(usage.prompt - carried.prefilled, 0), usage.generated + carried.generated
            response["output"] = []  # this backend saw only the end of it
            response["usage"] |= {
                "input_tokens": prompt,
                "output_tokens": generated,
                "total_tokens": prompt + generated,
                "input_tokens_details": {"cached_tokens": min(usage.cached, prompt)},
            }
        if 0 in cut or response["status"] == "incomplete":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"incomplete_details": None, "completed_at": response.get("created_at")}
        return [{"type": f"response.{response['status']}", "response": response}]

    def assemble(self, events: list[Json], closing: list[Json], body: Json) -> Json:
        output = Output(body)
        return _response(mended for event in (*events, *closing) for mended in output.take(event))

    def mender(self, body: Json) -> Output:
        return Output(body)


def _response(events: Iterable[Json]) -> Json:
    return next((event["response"] for event in events if event.get("type") in TERMINAL), {})


def _read_tool_choice(body: Json) -> tuple[str, list[str] | None]:
    """The mode, and the functions that it is limited to."""
    choice: Any = body.get("tool_choice") or "auto"
    only = None
    if isinstance(choice, dict) and choice.get("type") == "function":
        choice, only = "required", [required(choice, "name", str, "tool_choice.name")]
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = [
            tool for tool in objects(choice, "tools", "tool_choice.tools") if tool.get("type") == "function"
        ]
        only = [required(tool, "name", str, "tool_choice.tools[].name") for tool in allowed]
        choice = choice.get("mode") or "auto"
    if choice not in ("auto", "none", "required"):
        raise invalid(
            "`tool_choice` must be auto, none, required, a function or allowed_tools", "tool_choice"
        )
    return choice, only


def _with_schema(body: Json) -> tuple[Json, Site | None]:
    """llama-server overlooks `text.format`, but hands `response_format` on to its chat layer."""
    schema = constraints.find_schema(body)
    text = optional(body, "text", dict) or {}
    spelling = optional(text, "format", dict, "text.format") or {"type": "text"}
    if spelling.get("type") not in ("text", "json_object", "json_schema"):
        raise invalid("`text.format.type` must be text, json_object or json_schema", "text.format.type")
    if spelling["type"] != "text":
        if schema:
            raise constraints.conflict("`text.format`", f"`{schema[1]}`", schema[1])
        if spelling.get("schema") is not None:
            schema = spelling["schema"], "text.format.schema"
        elif spelling["type"] == "json_object":
            schema = {"type": "object"}, "text.format"
        else:
            raise invalid("`text.format.schema` is required", "text.format.schema")
        body = without(body, "text")
    return constraints.with_chat_schema(body, schema)
