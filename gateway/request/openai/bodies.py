"""What a server of OpenAI's API is sent, and what is refused because it could not honour it. Pure."""

from urllib.parse import unquote

import orjson

from gateway.backend.openai import Spelling
from gateway.checks.parameters import TUNING
from gateway.core.edits import without, without_nulls
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.dialects.thinking import OFF, SWITCH
from gateway.request.stages import Admitted
from gateway.wire.headers import header_list

IGNORED = "X-Gateway-Ignored"
PATHS = {f"/v1{path}": path for path in ("/chat/completions", "/completions", "/embeddings", "/rerank")}
CUTS = {"truncate", "truncate_prompt_tokens", "truncation_side", "truncation_direction"}
CUTS |= {"max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"}
COHERE_TOKENS_PER_DOCUMENT = 4096
THOUGHTS = "reasoning_content"  # as a field to leave out, it stands for those of the history
# A list, since strict providers refuse a field that they do not know, and others let one choose the model.
_SENT = {"prompt", "tools", "tool_choice", "parallel_tool_calls", "response_format", "n", "stop", "user"}
_SENT |= {"temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"}
_SENT |= {"top_logprobs", "verbosity", "prediction", "top_k", "min_p", "repetition_penalty", "min_tokens"}
_SENT |= {"ignore_eos", "input", "encoding_format", "query", "documents", "top_n", "input_type", *CUTS}
_LOST_ON_OLLAMA = {"top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "logit_bias"}
_LOST_ON_OLLAMA |= {"verbosity", "prediction", "input_type", *CUTS}
# The gateway acts on these itself, or restates them.
_HANDLED = {"model", "messages", "stream", "stream_options", "seed", "stop_sequences", "json_schema"}
_HANDLED |= {*Generative.limit_keys, "reasoning_effort", "chat_template_kwargs", "dimensions"}
_HANDLED |= {"timings_per_token", "cache_prompt", "return_documents", "return_text", "embd_normalize"}
_LLAMA_ONLY = TUNING | {"grammar", "grammar_triggers", "lora", "n_probs", "n_cmpl", "post_sampling_probs"}
_LLAMA_ONLY |= {"id_slot", "reasoning_format", "continue_final_message", "add_generation_prompt"}
_LLAMA_ONLY -= _SENT | _HANDLED
_NO_EFFECT = {"repeat_penalty": 1, "typical_p": 1, "id_slot": -1, "add_generation_prompt": True}  # or else 0
_OF_A_MESSAGE = ("role", "content", "name", "tool_calls", "tool_call_id")
_ANY_IMAGE = "data:image/*;base64,"
_IMAGE_TYPES = {"iVBO": "png", "R0lG": "gif", "UklG": "webp"}


def unsupported(model: str, what: str) -> GatewayError:
    return GatewayError(
        Code.UNSUPPORTED_BY_BACKEND, f"{what} needs llama.cpp, and '{model}' has `api: openai`"
    )


def only_loads(request: Admitted) -> bool:
    """Tokenizing nothing is how the gateway and its commands have a model loaded."""
    return request.dialect.path == "/tokenize" and without(request.asked, "model") == {"content": ""}


def name_ignored(request: Admitted, fields: set[str]) -> None:
    """Adds them to the reply's header."""
    if fields:
        named = map(unquote, filter(None, request.reply.headers.get(IGNORED, "").split(", ")))
        request.reply.headers[IGNORED] = header_list(sorted(fields.union(named)))


def check(request: Admitted) -> set[str]:
    """Raises for what cannot be honoured. Returns the fields that are unknown, and so are not sent."""
    reading, path, name = request.reading, request.dialect.path, request.offer.name
    if only_loads(request):
        return set()
    if path not in PATHS:
        raise unsupported(name, "counting tokens" if "tokens" in path else path)
    body = without_nulls(reading.body)
    if "reasoning_effort" in body:
        body = without(body, "thinking_budget_tokens")  # the effort stands for it
    for key in sorted(_LLAMA_ONLY & body.keys()):
        if body[key] not in (_NO_EFFECT.get(key, 0), []):
            raise invalid(unsupported(name, f"`{key}`").message, key)
    if reading.prefill:
        raise invalid(unsupported(name, "continuing an assistant's message").message, "messages")
    if "prompt" in body and (len(reading.prompts) > 1 or body.get("logprobs")):
        raise invalid(unsupported(name, "a list of prompts, or a prompt's `logprobs`,").message, "prompt")
    unknown = body.keys() - _SENT - _HANDLED - _LLAMA_ONLY
    return unknown - {"service_tier"} if body.get("service_tier") == "auto" else unknown


def lost_on_ollama(body: Json, request: Admitted) -> set[str]:
    """The fields that Ollama's /v1 would pass over. Raises where the answer would then be a wrong one."""
    server = f"'{request.offer.name}' is served by Ollama, whose /v1"
    if str(body.get("truncate", "")).lower() in ("false", "none"):
        raise invalid(f"{server} always cuts a long input; leave out `truncate`", "truncate")
    if "prompt" in body and request.observation.record.route == "/api/generate":
        raise invalid(f"{server} puts every prompt in the chat template, so `raw` cannot hold", "raw")
    return (_LOST_ON_OLLAMA & without_nulls(body).keys()) | ({"raw"} if "prompt" in body else set())


def restated(body: Json, request: Admitted, spelling: Spelling, left_out: set[str]) -> Json:
    """From a body for llama-server."""
    dialect, model = request.dialect, request.model
    sent = {key: body[key] for key in body if key in _SENT and body[key] not in (None, [])}
    sent["model"] = model.settings.remote_model or model.name
    if not isinstance(dialect, Generative):
        # What servers do anyway is not said: the gateway adds these itself, and strict ones know neither.
        usual = {"truncate": False, "max_tokens_per_doc": COHERE_TOKENS_PER_DOCUMENT}
        return without(sent, *left_out, *(key for key in usual if sent.get(key) == usual[key]))
    sent |= {"stream": True, "stream_options": {"include_usage": True}} | _format(body, request.asked)
    if (limit := dialect.max_tokens(body)) is not None and "max_tokens" not in left_out:
        sent[spelling.limit] = limit
    if request.reading.body.get("seed") not in (None, -1):  # any other is the gateway's own
        sent["seed"] = body["seed"]
    if dialect.templated:
        thought = spelling.thought if spelling.takes_thoughts and THOUGHTS not in left_out else ""
        history = [_signed(_message(each, thought), request, spelling) for each in body["messages"]]
        sent |= {"messages": history} | _reasoning(body, spelling, request.offer.name)
        # Some servers ignore `none`, and others take no history of calls without the tools.
        needs_tools = not spelling.is_ollama and any("tool_calls" in each for each in history)
        if body.get("tool_choice") == "none" and not needs_tools:
            sent = without(sent, "tools")
    return without(sent, *left_out, *(() if "tools" in sent else ("tool_choice", "parallel_tool_calls")))


def _format(body: Json, asked: Json) -> Json:
    """More servers know `json_object` than know schemas, and `strict` is the client's to ask for."""
    wrapper = (body.get("response_format") or {}).get("json_schema") or {}
    if (schema := wrapper.get("schema", body.get("json_schema"))) is None:
        return {}
    if schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    strict = ((asked.get("response_format") or {}).get("json_schema") or {}).get("strict") is True
    wrapper = {"name": "answer", "schema": schema} | ({"strict": True} if strict else {})
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}


def _reasoning(body: Json, spelling: Spelling, name: str) -> Json:
    arguments = body.get("chat_template_kwargs") or {}
    effort = OFF if arguments.get(SWITCH) is False else body.get("reasoning_effort")
    effort = effort or arguments.get("reasoning_effort")
    if spelling.template_arguments:
        arguments = ({SWITCH: effort != OFF} if effort else {}) | arguments
        level = None if effort == OFF else effort
        return without_nulls({"chat_template_kwargs": arguments or None, "reasoning_effort": level})
    if arguments.keys() - {SWITCH, "reasoning_effort"}:
        raise invalid(f"the server of '{name}' takes no `chat_template_kwargs`", "chat_template_kwargs")
    return {"reasoning_effort": effort} if effort else {}


def _message(message: Json, thought: str) -> Json:
    sent = {key: message[key] for key in _OF_A_MESSAGE if key in message}
    if isinstance(sent.get("content"), list):
        sent["content"] = list(map(_part, sent["content"]))
    if thought and message.get("reasoning_content"):
        sent[thought] = message["reasoning_content"]
    return without(sent, "name") if sent["role"] == "tool" else sent


def _signed(message: Json, request: Admitted, spelling: Spelling) -> Json:
    """With the `extra_content` that the server gave its calls, where the client has not kept that."""

    def signed(call: Json) -> Json:
        kept = spelling.signatures.get((request.sender.identity, str(call.get("id"))))
        return {"extra_content": orjson.loads(kept)} | call if kept else call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(signed, calls))} if calls else message


def _part(part: Json) -> Json:
    """An image from Ollama's API has no type, and only llama-server finds that in the bytes."""
    image = part.get("image_url")
    if not (isinstance(image, dict) and (url := str(image.get("url"))).startswith(_ANY_IMAGE)):
        return part
    kind = _IMAGE_TYPES.get(url[len(_ANY_IMAGE) :][:4], "jpeg")
    return part | {"image_url": image | {"url": url.replace("*", kind, 1)}}
