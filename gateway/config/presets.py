"""A model's `defaults` and `overrides`: a chat request's parameters, checked as a request's would be."""

import difflib
from typing import Annotated

import orjson
from pydantic import AfterValidator

from gateway.checks.parameters import TUNING, check_parameters
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.dialects import thinking
from gateway.dialects.fields import optional

_KNOWN = sorted({*TUNING, "system", "reasoning_effort", "chat_template_kwargs"})


def _checked(given: Json) -> Json:
    values = {key.lower(): value for key, value in given.items() if value is not None}
    if len(values) < sum(value is not None for value in given.values()):
        raise ValueError("a parameter is given twice")
    for key in sorted(values.keys() - _KNOWN):
        near = difflib.get_close_matches(key, _KNOWN, n=1)
        fix = f"did you mean `{near[0]}`?" if near else "set sampling, limits, `reasoning_effort` or `system`"
        raise ValueError(f"unknown parameter `{key}`; {fix}")
    if (effort := values.get("reasoning_effort")) is not None:
        values["reasoning_effort"] = thinking.OFF if effort is False else str(effort).lower()  # YAML's `off`
    try:
        values = orjson.loads(orjson.dumps(values, option=orjson.OPT_NON_STR_KEYS))
        thinking.check_effort(values)
        optional(values, "system", str)
        optional(values, "chat_template_kwargs", dict)
        check_parameters(values)
    except (GatewayError, orjson.JSONEncodeError) as error:
        raise ValueError(str(error)) from None
    return dict(values)


Preset = Annotated[Json, AfterValidator(_checked)]
