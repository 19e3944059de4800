"""A model's `defaults` and `overrides`: a chat request's parameters, checked as a request's would be."""

import re
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator

from gateway.checks.parameters import TUNING, check_parameters
from gateway.config.fields import unknown
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.dialects import thinking
from gateway.dialects.base import Generative
from gateway.dialects.fields import objects, optional, required

_KNOWN = sorted({*TUNING, "system", "messages", "reasoning_effort", "chat_template_kwargs"})
_NUMBER = re.compile(r"false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d\d?)?", re.ASCII)
_TEXTS = ("system", "messages", "stop", "dry_sequence_breakers")


def _numbers(value: Any) -> Any:
    """YAML reads `1e-3` as text, and so does the loader read the pairs of `logit_bias`."""
    if isinstance(value, list):
        return [_numbers(each) for each in value]
    is_json = isinstance(value, str) and _NUMBER.fullmatch(value)
    return orjson.loads(value) if is_json else value


def checked_preset(given: Json) -> Json:
    for key, value in given.items():
        if key.lower() not in _KNOWN:
            raise unknown(
                "parameter", key, value, _KNOWN, "set sampling, limits, `reasoning_effort` or `system`"
            )
    values = {key.lower(): value for key, value in given.items() if value is not None}
    if len(values) < sum(value is not None for value in given.values()):
        raise ValueError("a parameter is given twice")
    values |= {key: _numbers(value) for key, value in values.items() if key not in _TEXTS}
    if (effort := values.get("reasoning_effort")) is not None:
        values["reasoning_effort"] = thinking.OFF if effort is False else str(effort).lower()  # YAML's `off`
    try:
        values = orjson.loads(orjson.dumps(values, option=orjson.OPT_NON_STR_KEYS))
        thinking.check_effort(values)
        optional(values, "system", str)
        optional(values, "chat_template_kwargs", dict)
        for turn in objects(values, "messages"):
            if turn.keys() != {"role", "content"} or turn["role"] not in ("system", "user", "assistant"):
                raise ValueError(
                    "each of `messages` has a `role` (system, user or assistant) and a `content`"
                )
            required(turn, "content", str)
        check_parameters(values)
    except (GatewayError, orjson.JSONEncodeError) as error:
        raise ValueError(str(error)) from None
    # The limit gets one name, so that of two presets the nearer one wins.
    limits = [values.pop(key) for key in Generative.limit_keys if key in values]
    return dict(values) | ({"max_tokens": limits[0]} if limits else {})


Preset = Annotated[Json, AfterValidator(checked_preset)]
