"""Sampler and slot parameters: refused or made harmless. llama-server checks almost none of them."""

import math
from collections.abc import Iterable
from typing import Any

from gateway.core.edits import without
from gateway.core.errors import invalid
from gateway.core.types import Json

INT32 = 2**31 - 1
MAX_BIAS = 10_000  # far beyond any logit, yet finite: a ban that meets a grammar must leave a token to pick
MAX_WINDOW = 2**20  # penalty windows are allocated up front; no context is longer
MAX_BIASES, MAX_BIAS_TEXT = 2**18, 2**16  # entries, and characters of those that the backend must tokenize
MAX_INFILL_CANDIDATES = 256
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024

_BAN = -1e15  # outweighs all the biases that a request may add to a token
_COLDEST = 1e-3  # of a dynamic temperature
_LARGEST_PENALTY = 1e28  # a float32 still, after the multiplier and the temperature
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "dry_base": 1.75}  # llama-server's

_INTEGERS = {
    "mirostat": (0, 2),
    "top_k": (-INT32, INT32),
    "min_keep": (0, INT32),
    "n": (1, 4096),
    "n_cmpl": (1, 4096),
    "n_probs": (0, 256),
    "top_logprobs": (0, 256),
    "n_keep": (-1, INT32),
    "n_discard": (0, INT32),
    "n_indent": (0, INT32),
    "n_cache_reuse": (0, INT32),
    "id_slot": (-1, INT32),
    "dry_allowed_length": (0, MAX_WINDOW),
    "t_max_predict_ms": (-1, INT32),
    "thinking_budget_tokens": (-1, INT32),
    "reasoning_budget_tokens": (-1, INT32),
    "speculative.n_min": (0, 1024),
    "speculative.n_max": (0, 1024),
    "seed": (-(2**63), 2**64),
}
# Values above the second bound mean the same as the bound, and would overflow or allocate.
_CLAMPED = {
    "max_tokens": (-2, INT32),
    "max_completion_tokens": (-2, INT32),
    "max_output_tokens": (-2, INT32),
    "n_predict": (-2, INT32),
    "repeat_last_n": (-1, MAX_WINDOW),
    "dry_penalty_last_n": (-1, MAX_WINDOW),
}
# Bounds that keep every logit finite: a NaN fails an assertion in the sampler.
_NUMBERS = {
    "temperature": (-1e3, 1e3),
    "dynatemp_range": (0, 1e3),
    "dynatemp_exponent": (0, 10),
    "top_p": (0, 1e3),
    "min_p": (0, 1),
    "typical_p": (0, 1e3),
    "top_n_sigma": (-1e3, 1e3),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "repeat_penalty": (1e-3, 1e3),
    "frequency_penalty": (-1e3, 1e3),
    "presence_penalty": (-1e3, 1e3),
    "dry_multiplier": (0, 1e3),
    "dry_base": (0, 1e3),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 10),
    "adaptive_target": (-1e3, 1),
    "adaptive_decay": (0, 1),
    "speculative.p_min": (0, 1),
}
_FLAGS = frozenset({"stream", "ignore_eos", "cache_prompt", "timings_per_token", "parallel_tool_calls"})
# llama-server passes these from its chat layer to its sampler, and trusts them.
_INTERNAL = frozenset(
    {"chat_format", "chat_parser", "generation_prompt", "grammar_type", "parse_tool_calls"}
    | {"reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"}
)
_LISTS = {  # most entries, and the longest one
    "stop": (MAX_STOPS, MAX_STOP_LENGTH),
    "stop_sequences": (MAX_STOPS, MAX_STOP_LENGTH),
    "dry_sequence_breakers": (64, 40),  # each costs the main loop a pass over the vocabulary
    "samplers": (32, 32),
    "response_fields": (64, 256),
}
_READ_BY_GATEWAY = frozenset(
    {"n", "n_cmpl", "seed", "stream", "stop", "stop_sequences", "response_fields"}
    | {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"}
)
_CHECKED = frozenset(
    {*_NUMBERS, *_INTEGERS, *_CLAMPED, *_FLAGS, *_INTERNAL, *_LISTS, "logprobs", "logit_bias"}
)

# How an answer is sampled and where it stops, as opposed to its form.
TUNING = frozenset(
    {*_NUMBERS, *_INTEGERS, *_CLAMPED, "stop", "samplers", "dry_sequence_breakers", "logit_bias"}
    - {"n", "n_cmpl", "n_probs", "top_logprobs", "id_slot", "max_output_tokens"}
    | {"cache_prompt", "parallel_tool_calls"}
)


def check_parameters(body: Json, all_of_them: bool = True) -> Json:
    """Checks a generation request, and returns it with harmless values for those that would do harm."""
    names = body.keys() & (_CHECKED if all_of_them else _READ_BY_GATEWAY)
    body = body | {name: _checked(name, body[name]) for name in sorted(names) if body[name] is not None}
    if not all_of_them:
        return body
    _check_samplers(body)
    body = without(body, "backend_sampling")  # only a speed-up, and some of its mixes abort the backend
    body = _with_positive_dynamic_temperature(body)
    return _kept_to_allowed_tokens(body) if _is_constrained(body) else body


def refuse_extra_params(body: Json) -> None:
    """Newer builds merge this object into a request, where nothing in it would have been checked."""
    if body.get("extra_params"):
        raise invalid(
            "`extra_params` is not supported; put its fields at the top of the body", "extra_params"
        )


def with_banned(body: Json, tokens: Iterable[int]) -> Json:
    biases = body.get("logit_bias") or []
    if isinstance(biases, dict):
        return body | {"logit_bias": biases | {str(token): _BAN for token in tokens}}
    return body | {"logit_bias": [*biases, *((token, _BAN) for token in tokens)]}


def check_token_ids(ids: Iterable[Any], n_vocab: int | None, param: str, advice: str = "") -> None:
    last = (n_vocab or INT32) - 1
    for token in ids:
        if isinstance(token, int | float) and (type(token) is not int or not 0 <= token <= last):
            message = f"`{param}` holds token {token}, but the model's tokens are 0 to {last}"
            raise invalid(f"{message}. {advice}" if advice else message, param)


def biased_tokens(body: Json) -> list[Any]:
    biases = body.get("logit_bias") or ()
    if isinstance(biases, dict):
        return [int(key) for key in biases if key.removeprefix("-").isdecimal() and len(key) < 20]
    return [pair[0] for pair in biases]


def _checked(name: str, value: Any) -> Any:
    if name in _NUMBERS:
        _within(name, value, *_NUMBERS[name], whole=False)
        # Such a temperature is greedy all the same, and would divide a logit into infinity.
        return 0 if name == "temperature" and 0 < value < 1e-4 else value
    if name in _INTEGERS:
        return int(_within(name, value, *_INTEGERS[name]))
    if name in _CLAMPED:
        low, high = _CLAMPED[name]
        return int(min(_within(name, value, low, math.inf), high))
    if name in _LISTS:
        return _strings(name, value, *_LISTS[name])
    if name == "logit_bias":
        return _finite_biases(value)
    if name in _INTERNAL:
        raise invalid(f"`{name}` is internal to llama-server and cannot be set by a request", name)
    if isinstance(value, bool):
        return value
    if name == "logprobs":  # a flag for a chat, and a count for a completion
        return _within(name, value, *_INTEGERS["n_probs"])
    raise invalid(f"`{name}` must be true or false", name)


def _setting(body: Json, name: str) -> float:
    return _DEFAULTS[name] if body.get(name) is None else float(body[name])


def _is_constrained(body: Json) -> bool:
    has_format = body.get("response_format") not in (None, {}, {"type": "text"})
    return bool(has_format or body.get("grammar") or body.get("tools") or body.get("json_schema") is not None)


def _check_samplers(body: Json) -> None:
    samplers = body.get("samplers") or []
    if len(set(samplers)) < len(samplers):  # a temperature that is applied again and again overflows
        raise invalid("`samplers` names a sampler twice", "samplers")
    infill, top_k = ("i", "k") if isinstance(samplers, str) else ("infill", "top_k")
    if infill not in samplers:
        return
    if _is_constrained(body):
        message = "the infill sampler ends an answer where a grammar, a schema or tools forbid it; remove it"
        raise invalid(message, "samplers")
    is_narrowed = top_k in samplers[: samplers.index(infill)]
    if not (is_narrowed and 0 < _setting(body, "top_k") <= MAX_INFILL_CANDIDATES):
        message = f"put top_k before it, with a `top_k` from 1 to {MAX_INFILL_CANDIDATES}"
        raise invalid(f"the infill sampler compares all pairs of tokens; {message}", "samplers")


def _with_positive_dynamic_temperature(body: Json) -> Json:
    """Its range may reach down to zero, and just above zero the logits overflow."""
    spread = body.get("dynatemp_range")
    if not spread or (middle := _setting(body, "temperature")) - spread >= _COLDEST:
        return body
    hottest = max(middle + spread, _COLDEST)
    return body | {"temperature": (hottest + _COLDEST) / 2, "dynatemp_range": (hottest - _COLDEST) / 2}


def _kept_to_allowed_tokens(body: Json) -> Json:
    """A grammar only sets logits to minus infinity. If a sampler picks such a token, the backend aborts."""
    for name in ("thinking_budget_tokens", "reasoning_budget_tokens"):
        if body.get("grammar") and body.get(name) not in (None, -1):
            raise invalid(f"`{name}` forces tokens that `grammar` may forbid; send one of them", name)
    if body.get("xtc_threshold") is not None:  # it picks the last token at or above this probability
        body = body | {"xtc_threshold": max(body["xtc_threshold"], 1e-6)}
    if body.get("dry_multiplier"):  # a long repetition may be all that is allowed, and its penalty infinite
        base = _setting(body, "dry_base")
        growth = math.log(base if base >= 1 else _DEFAULTS["dry_base"])
        longest = int(math.log(_LARGEST_PENALTY) / max(growth, 1e-4))
        if body.get("dry_penalty_last_n") is None or not 0 <= body["dry_penalty_last_n"] <= longest:
            body = body | {"dry_penalty_last_n": longest}
    return body


def _within(name: str, value: Any, low: float, high: float, whole: bool = True) -> float:
    if type(value) not in (int, float) or (whole and value != int(value)):
        raise invalid(f"`{name}` must be {'an integer' if whole else 'a number'}", name)
    if not low <= value <= high:
        limits = f"at least {low:g}" if high >= INT32 and value < low else f"from {low:g} to {high:g}"
        raise invalid(f"`{name}` must be {limits}, not {value}", name)
    return value  # type: ignore[no-any-return]


def _strings(name: str, value: Any, most: int, longest: int) -> Any:
    words = [value] if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise invalid(f"`{name}` must be a string or a list of strings", name)
    if len(words) > most or any(len(word) > longest for word in words):
        raise invalid(f"`{name}` takes at most {most} strings of {longest} characters", name)
    # A string of samplers names one with each letter.
    return value if name == "samplers" else [word for word in words if word]


def _finite_biases(biases: Any) -> Any:
    pairs = list(biases.items()) if isinstance(biases, dict) else biases
    if isinstance(pairs, list) and len(pairs) > MAX_BIASES:
        raise invalid(f"`logit_bias` takes at most {MAX_BIASES} entries", "logit_bias")
    if not isinstance(pairs, list) or not all(_is_bias(pair) for pair in pairs):
        raise invalid("`logit_bias` must map tokens to numbers, or list [token, bias] pairs", "logit_bias")
    texts = (token for token, _ in pairs if isinstance(token, str))
    if sum(len(text) for text in texts if len(text) > 9 or not text.isdecimal()) > MAX_BIAS_TEXT:
        raise invalid(f"`logit_bias` takes at most {MAX_BIAS_TEXT} characters; use token ids", "logit_bias")
    finite = [
        (token, -MAX_BIAS if bias is False else max(-MAX_BIAS, min(bias, MAX_BIAS))) for token, bias in pairs
    ]
    return dict(finite) if isinstance(biases, dict) else finite


def _is_bias(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    token, bias = pair
    is_token = type(token) is int or (isinstance(token, str) and len(token) <= MAX_STOP_LENGTH)
    return is_token and (bias is False or type(bias) in (int, float))
