"""From a request to the body that its backend gets. Pure: each edit takes a body and gives a body."""

from collections.abc import Callable
from typing import NamedTuple

import orjson

from gateway.checks.parameters import with_banned
from gateway.config import flags
from gateway.config.settings import ModelSettings
from gateway.core.capabilities import Capabilities
from gateway.core.edits import replaced
from gateway.core.types import Json
from gateway.dialects.base import Generative, Reading
from gateway.pipeline.request import Request
from gateway.preflight.contract import Contract

_ANY_SEED = (-1, 2**32 - 1)


class Given(NamedTuple):
    """All that an edit may look at."""

    request: Request
    reading: Reading
    settings: ModelSettings
    capabilities: Capabilities
    contract: Contract | None = None


def limit(body: Json, given: Given) -> Json:
    """States the limit that will hold, where a resume can see it and under a name that every build reads."""
    dialect = given.request.dialect
    if not isinstance(dialect, Generative):
        return body
    if (most := dialect.max_tokens(body)) is None:
        flag = flags.value(given.settings.args, flags.MAX_TOKENS) or ""
        most = int(flag) if flag.isdecimal() else None if "max_tokens" in body else dialect.default_limit
    if most is None:
        return body
    return body | {key: most for key in dialect.limit_keys if key in body} | {"max_tokens": most}


def seed(body: Json, given: Given) -> Json:
    """A replay can repeat an answer only if it has the same seed, so every answer gets one."""
    if not isinstance(given.request.dialect, Generative):
        return body
    chosen = given.capabilities.seed if body.get("seed") is None else body["seed"]
    if chosen is not None and chosen not in _ANY_SEED:
        return body | {"seed": chosen}
    prompts = given.reading.prompts
    if len(prompts) > 1 and len({orjson.dumps(each.value) for each in prompts}) < len(prompts):
        return body  # one seed would give each copy of a prompt the same answer
    return body | {"seed": given.request.sender.seed}


def constraint(body: Json, given: Given) -> Json:
    """Puts what passed the checks in the place of each grammar and schema."""
    if (contract := given.contract) is None:
        return body
    body = replaced(body, {each.site.path: orjson.Fragment(each.rewrite.schema) for each in contract.schemas})
    if contract.backend_grammar:
        body = body | {"grammar": contract.backend_grammar}
    return with_banned(body, contract.banned) if contract.banned else body


EDITS: tuple[Callable[[Json, Given], Json], ...] = (limit, seed, constraint)


def prepare(given: Given) -> Json:
    body = given.reading.body
    for edit in EDITS:
        body = edit(body, given)
    return body
