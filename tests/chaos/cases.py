"""Seeded requests for the fuzzer: a constraint, parameters, or both, on a route that takes them."""

import copy
import json
import random
from dataclasses import dataclass
from typing import Any

from tests.chaos.parameters import random_parameters
from tests.support import grammars, schemas

CHAT, COMPLETIONS, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
PROMPTS = ("Hi", "The", "{", "1,", "é", " ")
END_TOKEN = 2
# The starter model ends a value within a few tokens only if it is pushed to.
HASTE = {'"': 12, "}": 16, "]": 16, '"}': 16, str(END_TOKEN): 30, " ": -20, "\n": -20}
OPENERS = ("the", "an", "<call>", " a", "é", "1")
RUN_ONS = ("there", "and", "<call>", " about", "ée", "12")
TOKENS = (
    "<|im_start|>",
    "<[1]>",
    "<[260]>",
    "<[1195]>",
    "<filename>",
    "!<[260]>",
    '"<"',
    '" "',
    '"t"',
    "[^a]",
)


@dataclass(frozen=True)
class Case:
    kind: str
    path: str
    body: dict
    grammar: str | None = None
    schema: Any = None  # of the answer, or of the arguments of the call that is demanded


def make_case(seed, number):
    """Each case has a generator of its own, so that it can be replayed alone."""
    rng = random.Random(f"{seed}/{number}")
    makers = {_grammar: 32, _schema: 26, _tool: 4, _lazy: 8, _tokens: 4, _parameters: 26}
    (maker,) = rng.choices(list(makers), list(makers.values()))
    case = maker(rng)
    case.body.update(seed=case.body.get("seed", number), stream=case.body.get("stream", rng.random() < 0.5))
    return case


def _request(rng, tokens=None, path=None, **fields):
    path = path or rng.choice([CHAT, COMPLETIONS, COMPLETIONS, NATIVE, NATIVE])
    prompt = rng.choice(PROMPTS)
    body = {"messages": [{"role": "user", "content": "Hi"}]} if path == CHAT else {"prompt": prompt}
    limit = {"n_predict" if path == NATIVE else "max_tokens": tokens or rng.randint(2, 5)}
    return path, {"model": "chat"} | body | limit | copy.deepcopy(fields)


def _grammar(rng):
    grammar = grammars.random_grammar(rng)
    extra = rng.choice([{}, {"logit_bias": {str(END_TOKEN): 30}}])
    return Case("grammar", *_request(rng, grammar=grammar, **extra), grammar=grammar)


def _schema(rng):
    schema = schemas.random_schema(rng)
    spelling = rng.choice(
        [
            {"json_schema": schema},
            {"response_format": {"type": "json_object", "schema": schema}},
            {"response_format": {"type": "json_schema", "schema": schema}},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
            {"response_format": {"type": "json_schema", "json_schema": schema}},
        ]
    )
    extra = {"tokens": 8, "logit_bias": HASTE} if rng.random() < 0.4 else {}
    return Case("schema", *_request(rng, **spelling, **extra), schema=schema)


def _tool(rng):
    schema = schemas.random_schema(rng)
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    choice = rng.choice(["auto", "none", "required", {"type": "function", "function": {"name": "f"}}])
    fields = {"tools": [tool], "tool_choice": choice}
    if choice in ("auto", "none"):
        return Case("tool", *_request(rng, path=CHAT, **fields))
    # Prose may come before the call, and the starter needs a push to open one.
    fields |= (
        {"logit_bias": HASTE | {"<": 25}, "stream": True}
        if rng.random() < 0.2
        else {"stream": True, "tokens": 3}
    )
    return Case("call", *_request(rng, path=CHAT, **{"tokens": 32} | fields), schema=schema)


def _lazy(rng):
    at = rng.randrange(len(OPENERS))
    opener = OPENERS[at]
    trigger = rng.choice(
        [
            {"type": 1, "value": opener},
            {"type": 2, "value": opener},
            {"type": 2, "value": rf"(?:^|\s)({opener})"},
            {"type": 3, "value": rf"[\s\S]*?({opener})[\s\S]*"},
            {"type": 0, "value": opener, "token": rng.choice([1195, 276, 253, END_TOKEN, 10**6])},
            {"type": rng.randint(2, 3), "value": schemas.random_pattern(rng)},
            {"type": 2, "value": rng.choice(schemas.HOSTILE_PATTERNS)},
        ]
    )
    rest = rng.choice(['"!"', "[0-9]+", ".*", "", '[a-z]* "."'])
    grammar = rng.choice([f"root ::= {json.dumps(opener, ensure_ascii=False)} {rest}"] * 4 + ["root ::= .*"])
    fields = {"grammar": grammar, "grammar_lazy": True, "grammar_triggers": [trigger]}
    push = {"preserved_tokens": [opener], "logit_bias": [[rng.choice([opener, RUN_ONS[at]]), 30]]}
    return Case("lazy", *_request(rng, **fields, **push))


def _tokens(rng):
    grammar = grammars.well_formed(rng, list(TOKENS))
    push = [[rng.choice([1, 260, 1195, 5]), 30]]
    return Case("tokens", *_request(rng, grammar=grammar, logit_bias=push), grammar=grammar)


def _parameters(rng):
    grammar = rng.choice([None, 'root ::= "yes" | "no"', "root ::= [0-9]+", 'root ::= "日本" [a-z]*'])
    fields = random_parameters(rng) | ({"grammar": grammar} if grammar else {})
    return Case("parameters", *_request(rng, **fields), grammar=grammar)
