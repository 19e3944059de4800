"""OpenAI chat completions."""

from collections.abc import Iterable, Iterator
from itertools import chain

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.types import Json
from gateway.dialects import constraints, conversation, custom_tools, thinking
from gateway.dialects.answer import Channel, Piece, ToolCalls
from gateway.dialects.base import AskBackend, Prompt, Reading
from gateway.dialects.choices import ChoiceStream, count_choices
from gateway.dialects.constraints import Constraints, SchemaSite
from gateway.dialects.fields import objects, optional, placed, required, wrong
from gateway.dialects.translation import text_part, tool_call
from gateway.wire.structure import StructureLimit

# Where OpenRouter and LiteLLM send a thought back, as a list of blocks; and where a block has its text.
_REASONING_BLOCKS, _THOUGHTS = ("reasoning_details", "thinking_blocks"), ("text", "thinking", "summary")
_RENDERED = frozenset({"role", "content", "reasoning_content", "tool_calls"})  # of an assistant's message
SEARCH = "web_search_options"
_CONSTRAINING = constraints.KEYS | {"tools", "tool_choice"}


class Chat(ChoiceStream):
    api = "chat"
    path = "/v1/chat/completions"
    object = "chat.completion"
    templated = True

    def read(self, body: Json) -> Reading:
        if not (given := objects(body, "messages")):
            raise wrong("messages", "must hold at least one message")
        optional(body, "stream_options", dict)
        history = _History()
        history.left_out.update(() if body.get(SEARCH) is None else [SEARCH])
        messages = [each if _is_simple(each) else history.read(each, at) for at, each in enumerate(given)]
        body, found = _read_constraints(body | {"messages": messages})
        prefill, slots = conversation.prefill(messages), count_choices(body)
        if slots > 1 and found.output and found.may_call:
            raise constraints.conflict("`n` above 1", "tools and a schema together", "n")
        thinking.check_effort(body)
        constraints.check_prefill(prefill, found)
        head = [body.get("tools"), body.get("response_format"), optional(body, "chat_template_kwargs", dict)]
        head += [body["reasoning_effort"]] if "reasoning_effort" in body else []
        prompt, parts = conversation.read_history(head, messages)
        return Reading(body, found, [prompt], parts, {}, history.media, prefill, slots, history.left_out)

    async def count(self, body: Json, prompt: Prompt, ask: AskBackend) -> int:
        return await conversation.count_chat(body, ask)

    def shortened(self, body: Json, turns: int) -> Json | None:
        messages = conversation.without_oldest(body["messages"], turns)
        return body | {"messages": messages} if messages else None

    def needs_plain(self, body: Json) -> bool:
        return bool(body.get("logprobs") and body.get("tools"))

    def continued(self, body: Json, text: str, reasoning: str = "") -> Json | None:
        *earlier, last = body["messages"]
        if last["role"] != "assistant":
            earlier, last = body["messages"], {"role": "assistant"}
        elif last.get("tool_calls") or not isinstance(last.get("content"), str | None):
            return None
        last = last | {"content": (last.get("content") or "") + text}
        if reasoning:
            last["reasoning_content"] = (last.get("reasoning_content") or "") + reasoning
        # Said outright, it holds under --no-prefill-assistant too.
        how = {"continue_final_message": "content" if text else body.get("continue_final_message") or True}
        return body | {"messages": [*earlier, last], "add_generation_prompt": False} | how

    def pieces(self, event: Json) -> list[Piece]:
        found = []
        for choice in event.get("choices") or ():
            delta, index = choice.get("delta") or choice.get("message") or {}, choice.get("index", 0)
            if text := delta.get("reasoning_content"):
                found.append(Piece(Channel.REASONING, text, index))
            if text := delta.get("content"):
                found.append(Piece(Channel.TEXT, text, index))
            for call in delta.get("tool_calls") or ():
                function = call.get("function") or {}
                if text := function.get("name"):
                    found.append(Piece(Channel.CALL, text, index))
                if text := function.get("arguments"):
                    found.append(Piece(Channel.ARGUMENTS, text, index))
        return found

    def is_droppable_prose(self, event: Json) -> bool:
        return [set(choice.get("delta") or ()) for choice in event.get("choices") or ()] == [{"content"}]

    def _content(self, chunks: list[Json]) -> Json:
        deltas = [delta for chunk in chunks if (delta := chunk.get("delta"))]
        message: Json = {"role": "assistant", "content": ""}
        for key in sorted(set().union(*deltas) - {"role"}):
            if values := [value for delta in deltas if (value := delta.get(key))]:
                message[key] = whole_calls(chain(*values)) if key == "tool_calls" else "".join(values)
        return {"message": message}


def _is_simple(message: Json) -> bool:
    return len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str


def _without_legacy_calls(message: Json, at: int) -> Json:
    """Templates know `function_call` and the `function` role that answers it only as tool calls."""
    if message["role"] == "function":
        return message | {"role": "tool", "tool_call_id": f"call_{at - 1}"}
    if (function := message.get("function_call")) and not message.get("tool_calls"):
        call = {"id": f"call_{at}", "function": function}
        return without(message, "function_call") | {"tool_calls": [call]}
    return message


class _History:
    """Checks a request's messages one by one, and gathers their media and the fields that are left out."""

    def __init__(self) -> None:
        self.media: list[str] = []
        self.left_out: set[str] = set()
        # Arguments are text to the body's limits, but the gateway and the backend both parse them.
        self._limit = StructureLimit("the arguments of a history's tool calls")

    def read(self, message: Json, at: int) -> Json:
        param = f"messages[{at}]"
        required(message, "role", str, param)
        message = _without_legacy_calls(message, at)
        if message["role"] == "assistant" and not message.keys() <= _RENDERED:
            message = self._with_all_its_words(message, param)
        if "tool_calls" in message:
            where = f"{param}.tool_calls[]"
            calls = [self._call(each, where) for each in objects(message, "tool_calls", param)]
            message = message | {"tool_calls": calls} if calls else without(message, "tool_calls")
        if type(message.get("tool_call_id")) is int:
            message = message | {"tool_call_id": str(message["tool_call_id"])}
        if "content" not in message and message["role"] == "assistant":  # an empty answer, less its nulls
            return message | {"content": None}
        if isinstance(message.get("content"), str | None):
            return message
        parts, texts = objects(message, "content", param), []
        for part in parts:
            if (kind := part.get("type")) in ("text", "refusal"):
                texts.append(required(part, kind, str, f"{param}.content[]"))
            else:
                self.media += _media_urls(part)
        # llama-server joins them too, unless its probe of the template failed: then it renders nothing.
        return message | {"content": "\n".join(texts)} if len(texts) == len(parts) else message

    def _with_all_its_words(self, message: Json, param: str) -> Json:
        """Templates read an assistant's `content` and `reasoning_content`, and no other spelling of them."""
        self.left_out.update(key for key in ("name", "audio", "annotations") if message.get(key))
        for key in ("reasoning", "thinking"):
            if isinstance(message.get(key), str) and not message.get("reasoning_content"):
                message = without(message, key) | {"reasoning_content": message[key]}
        for key in _REASONING_BLOCKS:
            if message.get(key) and not message.get("reasoning_content"):  # which they would only repeat
                blocks = objects(message, key, param)
                texts = [each[name] for each in blocks for name in _THOUGHTS if type(each.get(name)) is str]
                if thought := "".join(texts):
                    message = without(message, key) | {"reasoning_content": thought}
                else:
                    self.left_out.add(key)  # they are encrypted
        if isinstance(refusal := message.get("refusal"), str) and refusal:
            said = message.get("content") or ""
            said = [*said, text_part(refusal)] if isinstance(said, list) else f"{said}{refusal}"
            message = without(message, "refusal") | {"content": said}
        return message

    def _call(self, call: Json, param: str) -> Json:
        call = custom_tools.as_function_call(call, param)
        function = required(call, "function", dict, param)
        arguments = conversation.whole_arguments(function.get("arguments") or "", self._limit)
        if type(call.get("id")) is int:
            call = call | {"id": str(call["id"])}
        function = function | {"arguments": arguments}
        return call | {"type": call.get("type") or "function", "function": function}


def _media_urls(part: Json) -> Iterator[str]:
    """Whatever a build might fetch: newer ones take a URL for audio and video too, also as `data`."""
    yield "data:"
    for key, value in part.items():
        source = value if isinstance(value, dict) else {"url": value} if key.endswith("url") else {}
        if "url" in source:
            yield str(source["url"])
        if isinstance(data := source.get("data"), str) and "://" in data[:16]:
            yield data


def _read_constraints(body: Json) -> tuple[Json, Constraints]:
    if _CONSTRAINING.isdisjoint(body):
        return body, constraints.NONE
    choice, only = body.get("tool_choice") or "auto", None
    if isinstance(choice, dict):
        # llama-server reads any object as "auto", so it is offered the chosen tools alone.
        choice, only = _chosen(choice)
        body = body | {"tool_choice": choice}
    if choice not in ("auto", "none", "required"):
        raise wrong("tool_choice", "must be auto, none, required or a function")
    tools, sites = _offer(body, only)
    if body.get("tools"):
        body = body | {"tools": tools}
    grammar = constraints.find_grammar(body)
    body, output = constraints.with_chat_schema(body, constraints.find_schema(body))
    return body, Constraints(grammar, output, sites, bool(sites) and choice != "none", choice == "required")


def _offer(body: Json, only: list[str] | None) -> tuple[list[Json], dict[str, SchemaSite]]:
    tools, sites, names = list[Json](), {}, set()
    for where, tool in placed(body, "tools"):
        tool, param = custom_tools.as_function(tool, where), f"{where}.function"
        function = constraints.completed(required(tool, "function", dict, where))
        if (name := required(function, "name", str, param)) in names:
            raise invalid("two tools have the same name", "tools")
        names.add(name)
        if only is None or name in only:
            path, strict = ("tools", len(tools), "function", "parameters"), function.get("strict") is True
            sites[name] = SchemaSite(function["parameters"], path, f"{param}.parameters", strict)
            tools.append(tool | {"function": function})
    return tools, sites


def _chosen(choice: Json) -> tuple[str, list[str]]:
    allowed = optional(choice, "allowed_tools", dict, "tool_choice")
    named = objects(allowed, "tools", "tool_choice.allowed_tools") if allowed else [choice]
    named = [custom_tools.as_function(each, "tool_choice") for each in named]
    functions = [required(each, "function", dict, "tool_choice") for each in named]
    names = [required(function, "name", str, "tool_choice.function") for function in functions]
    return required(allowed, "mode", str, "tool_choice.allowed_tools") if allowed else "required", names


def whole_calls(deltas: Iterable[Json]) -> list[Json]:
    calls = ToolCalls()
    for delta in deltas:
        calls.add(delta)
    return [tool_call(each.id, each.name, each.arguments) | each.extra for each in calls.values()]
