"""Restates a request to /api/chat or /api/generate for a dialect that llama-server speaks."""

from collections.abc import Mapping
from typing import NamedTuple

from gateway.core.errors import GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects import thinking, translation
from gateway.dialects.base import Generative
from gateway.dialects.chat import Chat
from gateway.dialects.completions import Completions, Infill
from gateway.dialects.constraints import conflict, find_grammar
from gateway.dialects.fields import optional, wrong
from gateway.dialects.ollama import history

MAX_TOP_LOGPROBS = 20
# Other options are ignored. They size or place a model, as `num_ctx` does, and that is the config's business.
OPTIONS = {
    "n_predict": "num_predict",
    **{name: name for name in ("seed", "stop", "temperature", "top_k", "top_p", "min_p", "typical_p")},
    **{name: name for name in ("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
_NAMES = dict.fromkeys(("json_schema", "response_format.json_schema.schema"), "format") | {
    ours: f"options.{theirs}" for ours, theirs in OPTIONS.items()
}
_NO_TEMPLATE = "{{.Prompt}}"  # how editors ask for raw mode


class OllamaTranslation(NamedTuple):
    dialect: Generative
    body: Json
    names: Mapping[str, str]  # what the client calls the fields of `body`
    top_logprobs: int


def chat(request: Json) -> OllamaTranslation:
    body = {"messages": history.messages(request)} | _thinking(request)
    if tools := history.tools(request):
        body["tools"] = tools
    return _restated(Chat(), body, request)


def generate(request: Json) -> OllamaTranslation:
    prompt, suffix, system, template = (
        optional(request, key, str) or "" for key in ("prompt", "suffix", "system", "template")
    )
    if optional(request, "context", list):
        raise invalid("`context` is not supported; send the conversation to /api/chat", "context")
    if template and "".join(template.split()) != _NO_TEMPLATE:
        raise invalid("`template` is not supported; render the prompt yourself and set `raw`", "template")
    raw = optional(request, "raw", bool) or bool(template)
    if raw and system:
        raise invalid("a raw prompt takes no `system`; put that text in the prompt", "system")
    if (raw or suffix) and request.get("images"):
        raise invalid("`images` need the chat template, so they cannot go with `raw` or `suffix`", "images")
    if raw and suffix:
        raise invalid("a raw prompt takes no `suffix`; put that text in the prompt", "suffix")
    if raw:
        return _restated(Completions(), {"prompt": prompt}, request)
    if suffix:
        body: Json = {"input_prefix": prompt, "input_suffix": suffix}
        return _restated(Infill(), body, request, input_prefix="prompt", input_suffix="suffix")
    turns = [{"role": "system", "content": system}] if system else []
    body = {"messages": [*turns, {"role": "user", "content": history.content(prompt, request)}]}
    return _restated(Chat(), body | _thinking(request), request, messages="prompt")


def streams(request: Json) -> bool:
    return optional(request, "stream", bool) is not False


def renamed(error: GatewayError, names: Mapping[str, str]) -> GatewayError:
    """Ollama's clients show nothing but the message, so that must name the field too."""
    if (name := names.get(error.details.get("param") or "")) is None:
        return error
    error = translation.renamed(error, names)
    message = error.message if f"`{name}`" in error.message else f"`{name}`: {error}"
    return GatewayError(error.code, message, **error.details)


def _restated(dialect: Generative, body: Json, request: Json, **names: str) -> OllamaTranslation:
    fields = {"model": request.get("model"), "stream": streams(request)}
    fields |= {"service_tier": request["service_tier"]} if "service_tier" in request else {}
    fields |= sampling(optional(request, "options", dict) or {}) | _constraint(request)
    top = optional(request, "top_logprobs", int) or 0
    if not 0 <= top <= MAX_TOP_LOGPROBS:
        raise invalid(f"`top_logprobs` must be from 0 to {MAX_TOP_LOGPROBS}", "top_logprobs")
    if optional(request, "logprobs", bool):
        asked = max(top, 1)  # with no alternatives, llama-server leaves out the chosen token too
        fields |= {"logprobs": True, "top_logprobs": asked} if dialect.templated else {"n_probs": asked}
    return OllamaTranslation(dialect, body | fields, {**_NAMES, **names}, top)


def sampling(options: Json) -> Json:
    found = {ours: options[theirs] for ours, theirs in OPTIONS.items() if options.get(theirs) is not None}
    if type(limit := found.get("n_predict")) in (int, float) and limit is not None and limit <= 0:
        del found["n_predict"]  # to Ollama, 0 is no limit either
    return found


def _constraint(request: Json) -> Json:
    grammar, schema = find_grammar(request), request.get("format")
    if schema in (None, ""):
        return {"grammar": grammar} if grammar else {}
    if schema != "json" and not isinstance(schema, dict):
        raise wrong("format", 'must be "json" or a JSON Schema object')
    if grammar:
        raise conflict("`grammar`", "`format`", "grammar")
    return {"json_schema": {"type": "object"} if schema == "json" else schema}


def _thinking(request: Json) -> Json:
    if (think := request.get("think")) in (None, ""):
        return {}
    if isinstance(think, bool):
        return {"chat_template_kwargs": {"enable_thinking": think}}
    if think not in thinking.EFFORTS:
        raise invalid(f"`think` must be true, false or one of {', '.join(thinking.EFFORTS)}", "think")
    return {"reasoning_effort": think}
