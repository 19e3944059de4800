"""The soak's clients: valid requests on every API, invalid and hostile ones, hang-ups and slow reads."""

import json
import socket
import time
from dataclasses import dataclass, replace

import httpx

from tests.chaos import fuzz
from tests.chaos.cases import CHAT, COMPLETIONS, NATIVE, make_case
from tests.chaos.oracle import obeys_grammar, obeys_schema
from tests.chaos.replies import read_reply

PROMPTS = ("Count to ten.", "Name a color.", "Say hello.", "Is ice cold?")
GRAMMARS = ('root ::= "yes" | "no"', 'root ::= [0-9]{1,3} ("," [0-9]{1,3}){3}', 'root ::= "日本: " [a-z ]+')
SCHEMA = {
    "type": "object",
    "properties": {"color": {"enum": ["red", "blue"]}},
    "required": ["color"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "paint", "parameters": SCHEMA, "strict": True}}
TEXTS = ["Paris is in France.", "Cats purr."]
DIVERGED = "a replay did not repeat"


@dataclass(frozen=True)
class Errand:
    path: str
    body: dict
    grammar: str | None = None
    schema: dict | None = None
    entries: tuple[str, int] | None = None  # the list in the reply that holds the results, and its length


class Client:
    """Each visit returns what it was, and the claim that it broke with the evidence, or None."""

    def __init__(self, url, rng):
        # A small receive buffer lets a slow reader push back on the gateway.
        transport = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)])
        self.http = httpx.Client(base_url=url, timeout=240, transport=transport, trust_env=False)
        self._rng = rng

    def post(self, path, body):
        return self.http.post(path, content=json.dumps(body))

    def visit(self):
        visits = {self.valid: 12, self.invalid: 2, self.hostile: 4, self.hang_up: 2, self.read_slowly: 1}
        (visit,) = self._rng.choices(list(visits), list(visits.values()))
        try:
            return visit.__name__, visit()
        except (httpx.HTTPError, ValueError) as error:
            return visit.__name__, ("no terminal event", repr(error))

    def valid(self, errand=None, pause=0):
        errand = errand or self._rng.choice([generation] * 4 + [lookup])(self._rng)
        with self.http.stream("POST", errand.path, json=errand.body) as response:
            content = b"".join(time.sleep(pause) or chunk for chunk in response.iter_bytes(8192))
        reply = read_reply(errand.path, response.status_code, response.headers["content-type"], content)
        claim = _broken_claim(errand, reply)
        return claim and (claim, f"{errand.path} {json.dumps(errand.body)} -> {reply}")

    def read_slowly(self):
        body = {"model": "chat", "prompt": "One, two,", "n_predict": 10, "n_probs": 256, "stream": True}
        return self.valid(Errand(NATIVE, body), pause=0.1)

    def hang_up(self):
        """Leaves at any point: in the queue, before the first event, or in mid-stream."""
        errand, patience = generation(self._rng), self._rng.choice([0.01, 0.1, 1])
        try:
            with self.http.stream("POST", errand.path, json=errand.body, timeout=patience) as response:
                next(response.iter_raw(), None)
        except httpx.TimeoutException:
            pass

    def invalid(self):
        errand = generation(self._rng)
        too_long = json.dumps(generation(self._rng, "word " * 3000, errand.path).body)
        content, status = self._rng.choice(
            [
                (json.dumps(errand.body)[:-9], 400),
                ("[]", 400),
                (json.dumps(errand.body | {"model": "absent"}), 404),
                (json.dumps(errand.body | {"model": "embed"}), 400),
                *[(too_long, 400)] * (not errand.path.startswith("/api/")),
            ]
        )
        response = self.http.post(errand.path, content=content)
        if response.status_code == status:
            return None
        # Behind a long wait, a stream's headers have gone out before its error is known.
        reply = read_reply(
            errand.path, response.status_code, response.headers["content-type"], response.content
        )
        late = response.status_code == 200 and reply.error
        return None if late else ("bad request mishandled", f"{errand.path} {content[:200]} -> {reply}")

    def hostile(self):
        seed = self._rng.getrandbits(32)
        case = make_case(seed, 0)
        outcome, finding = fuzz.judge(case, fuzz.ask(self, case))
        if finding is None:
            return None
        claims = {"finished": "constraint broken", "cut": "constraint broken", "broken": "no terminal event"}
        claim = "replay diverged" if DIVERGED in finding else claims.get(outcome, "bad request mishandled")
        return claim, f"fuzz --seed {seed} --only 0: {finding}"


def generation(rng, prompt=None, path=None):
    prompt, tokens = prompt or rng.choice(PROMPTS), rng.choice([4, 8, 20])
    messages = [{"role": "user", "content": prompt}]
    format_ = {"type": "json_schema", "schema": SCHEMA}
    bodies = {  # the plain request, and what adds a schema to it
        CHAT: ({"messages": messages, "max_tokens": tokens}, {"response_format": format_}),
        COMPLETIONS: ({"prompt": prompt, "max_tokens": tokens}, {"json_schema": SCHEMA}),
        NATIVE: ({"prompt": prompt, "n_predict": tokens}, {"json_schema": SCHEMA}),
        "/v1/messages": ({"messages": messages, "max_tokens": tokens}, None),
        "/v1/responses": ({"input": prompt, "max_output_tokens": tokens}, {"text": {"format": format_}}),
        "/api/chat": ({"messages": messages, "options": {"num_predict": tokens}}, {"format": SCHEMA}),
        "/api/generate": ({"prompt": prompt, "options": {"num_predict": tokens}}, {"format": SCHEMA}),
    }
    path = path or rng.choice([CHAT, *bodies])
    body, with_schema = bodies[path]
    body |= {"model": "chat", "stream": rng.random() < 0.7}
    roll = rng.random()
    if roll < 0.3 and with_schema:
        return Errand(path, body | with_schema, schema=SCHEMA)
    if roll < 0.6 and path in (CHAT, COMPLETIONS, NATIVE):
        grammar = rng.choice(GRAMMARS)
        return Errand(path, body | {"grammar": grammar}, grammar=grammar)
    if roll < 0.7 and path == CHAT and prompt in PROMPTS:
        call = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 64, "temperature": 0}
        messages[0]["content"] = "Call the paint tool."  # asked anything else, the starter answers in prose
        return Errand(path, body | call, schema=SCHEMA)
    return Errand(path, body)


def lookups():
    embed = Errand("/v1/embeddings", {"model": "embed", "input": TEXTS}, entries=("data", 2))
    return [
        embed,
        replace(embed, path="/api/embed", entries=("embeddings", 2)),
        Errand(
            "/v1/rerank", {"model": "rerank", "query": "Paris", "documents": TEXTS}, entries=("results", 2)
        ),
        Errand("/tokenize", {"model": "chat", "content": "Hello"}, entries=("tokens", 1)),
        Errand("/grammar", {"grammar": GRAMMARS[0], "samples": ["yes"]}, entries=("samples", 1)),
    ]


def lookup(rng):
    return rng.choice(lookups())


def _broken_claim(errand, reply):
    if reply.error:
        return "replay diverged" if DIVERGED in str(reply.error) else "valid request failed"
    if not reply.ended:
        return "no terminal event"
    if errand.entries:
        key, count = errand.entries
        return None if len(reply.last[key]) == count else "valid request failed"
    text = reply.arguments if "tools" in errand.body else reply.text.rstrip("\ufffd")
    if errand.grammar and not obeys_grammar(errand.grammar, text, not reply.cut):
        return "constraint broken"
    return "constraint broken" if errand.schema and not obeys_schema(SCHEMA, text, not reply.cut) else None
