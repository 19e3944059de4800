"""From a request to the body that its backend gets. Pure: each edit takes a body and gives a body."""

from functools import reduce
from typing import NamedTuple

import orjson

from gateway.checks.contract import Contract
from gateway.checks.parameters import with_banned
from gateway.config import flags
from gateway.config.models import ModelSettings
from gateway.core.capabilities import Capabilities
from gateway.core.edits import replaced, without
from gateway.core.sender import Sender
from gateway.core.types import Json
from gateway.dialects import constraints, history_edits, thinking, tool_schemas
from gateway.dialects.base import Dialect, Generative, Reading, limit_left
from gateway.dialects.chat import SEARCH
from gateway.dialects.history_edits.base import joined, leading_system
from gateway.request.stages import Admitted
from gateway.wire.headers import header_list

_ANY_SEED = (-1, 2**32 - 1)
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")  # where -1 means the whole context


class Given(NamedTuple):
    """What is known of a request and its model when its body is edited. An edit may look at no more."""

    dialect: Dialect
    sender: Sender
    reading: Reading
    settings: ModelSettings
    capabilities: Capabilities
    contract: Contract | None = None


def limit(body: Json, given: Given) -> Json:
    """States the limit that will hold, where a resume can see it and under a name that every build reads."""
    dialect = given.dialect
    if not isinstance(dialect, Generative):
        return body
    if (most := dialect.max_tokens(body)) is None:
        flag = flags.value(given.settings.args, flags.MAX_TOKENS) or ""
        most = limit_left(body, int(flag)) if flag.isdecimal() else None
    if most is None:
        return body
    return body | {key: most for key in dialect.limit_keys if key in body} | {"max_tokens": most}


def ranges(body: Json, given: Given) -> Json:
    """Spells out values that clients have long sent, and that newer builds refuse as out of range."""
    if not isinstance(dialect := given.dialect, Generative):
        return body
    whole = {key: given.capabilities.n_ctx for key in _WINDOWS if body.get(key) == -1}
    endless = {key: -1 for key in dialect.limit_keys if body.get(key) == -2}  # until the context is full
    decay = body.get("adaptive_decay")
    capped = {"adaptive_decay": 0.99} if isinstance(decay, int | float) and decay > 0.99 else {}
    return body | whole | endless | capped if whole or endless or capped else body


def seed(body: Json, given: Given) -> Json:
    """A replay can repeat an answer only if it has the same seed, so every answer gets one."""
    if not isinstance(given.dialect, Generative):
        return body
    chosen = given.capabilities.seed if body.get("seed") is None else body["seed"]
    if chosen is not None and chosen not in _ANY_SEED:
        return body | {"seed": chosen}
    prompts = given.reading.prompts
    if len(prompts) > 1 and len({orjson.dumps(each.value) for each in prompts}) < len(prompts):
        return body  # one seed would give each copy of a prompt the same answer
    return body | {"seed": given.sender.seed}


def history(body: Json, given: Given) -> Json:
    """Changes what the template would refuse or lose."""
    if not given.dialect.templated:
        return body
    messages, changes = history_edits.edited(body["messages"], _needed_edits(given))
    return body | {"messages": messages} if changes else body


def descriptions(body: Json, given: Given) -> Json:
    """Ends the system prompt with a schema that has descriptions."""
    note, change = _schema_note(given)
    if change != "schema-shown":
        return body
    messages, shown = body["messages"], {"role": "system", "content": note}
    count = leading_system(messages)
    at = max(count - 1, 0)
    return body | {"messages": [*messages[:at], joined([*messages[at:count], shown]), *messages[count:]]}


def _schema_note(given: Given) -> tuple[str, str]:
    """The note, and its name in a header. One that could take over a quarter of the context is left out."""
    if not (given.dialect.templated and given.reading.constraints.output and given.capabilities.llama_cpp):
        return "", ""
    note = constraints.schema_note(given.reading.body)
    return note, note and ("schema-shown" if len(note) <= given.capabilities.n_ctx else "schema-not-shown")


def reasoning(body: Json, given: Given) -> Json:
    """Under a grammar the model does not reason, or the grammar would hold for the thought instead."""
    if not given.dialect.templated:
        return body
    traits, found = given.capabilities.traits, given.reading.constraints
    body = thinking.with_arguments(body, traits)
    if found.output and traits.thought_end:
        body = body | {"reasoning_format": "auto"}  # any other puts the thought into the content
    if not traits.continues_reasoning or body.get("add_generation_prompt") is False:
        return body
    if found.grammar and not body.get("grammar_lazy") and not thinking.is_in_grammar(found.grammar, traits):
        return thinking.skipped(body)
    # Where a template has no switch, this is the only way. But a call may have to come before the content.
    return thinking.skipped(body) if not (traits.switch or found.may_call) and thinking.is_off(body) else body


def constraint(body: Json, given: Given) -> Json:
    """Puts what passed the checks in the place of each grammar and schema."""
    if (contract := given.contract) is None:
        return body
    schemas = {each.site.path: each.rewrite.schema for each in contract.schemas}
    if not given.capabilities.traits.takes_type_lists:
        for path in (each.site.path for each in contract.tools.values()):
            schemas[path] = tool_schemas.without_type_lists(schemas[path])
    body = replaced(body, {path: orjson.Fragment(schema) for path, schema in schemas.items()})
    if contract.backend_grammar:
        body = body | {"grammar": contract.backend_grammar}
    return with_banned(body, contract.banned) if contract.banned else body


def tools_first(body: Json, given: Given) -> Json:
    """Under a schema llama-server lets no tool be called, so the schema waits until none has been."""
    found = given.reading.constraints
    waits = found.output and found.may_call and not given.reading.prefill
    return without(body, "response_format") if waits else body


EDITS = (limit, ranges, seed, descriptions, history, reasoning, constraint, tools_first)


def prepared_body(request: Admitted, reading: Reading, capabilities: Capabilities) -> Json:
    """The body for a reading of this request. The reply's headers name what its history needed."""
    given = Given(
        request.dialect, request.sender, reading, request.model.settings, capabilities, request.contract
    )
    edits = EDITS if capabilities.llama_cpp else (history, tools_first)  # the rest speak to llama-server
    body = reduce(lambda body, edit: edit(body, given), edits, reading.body)
    request.reply.headers.pop("X-Gateway-Adapted", None)
    changes = [change] if (change := _schema_note(given)[1]) else []
    if body.get("messages") is not reading.body.get("messages"):
        described = descriptions(reading.body, given)
        changes += history_edits.edited(described["messages"], _needed_edits(given))[1]
    if changes:
        request.reply.headers["X-Gateway-Adapted"] = header_list(changes)
    if reading.left_out and (left_out := _left_out(given)):
        request.reply.headers["X-Gateway-Dropped-Input"] = header_list(left_out)
    return body


def _left_out(given: Given) -> list[str]:
    """An assistant's name is lost only where a user's has to be spelt out. A provider may search the web."""
    kept = {"name": "names-as-text" not in _needed_edits(given), SEARCH: not given.capabilities.llama_cpp}
    return sorted(each for each in given.reading.left_out if not kept.get(each))


def _needed_edits(given: Given) -> frozenset[str]:
    traits, body = given.capabilities.traits, given.reading.body
    needed = traits.edits_with_tools if body.get("tools") else traits.edits
    if given.reading.media and not given.capabilities.vision:
        needed |= {"tool-images-as-notes"}
    if body["messages"][-1]["role"] != "assistant":
        return needed
    answered = body.get("add_generation_prompt") is not False
    return needed | ({"one-prefill", "turn-after-calls"} if answered else {"one-prefill"})
