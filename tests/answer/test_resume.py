"""Real backends are killed, frozen and poisoned, and clients do not notice."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.answers import RECITAL, chat, read, stream
from tests.support.served import Served, chat_model, until

CHAT = "/v1/chat/completions"
RECITE = chat(RECITAL, max_tokens=28, cache_prompt=False, stream_options={"include_usage": True})
RAW = {"model": "chat", "prompt": "1, 2, 3, 4, 5,", "max_tokens": 28, "temperature": 0}
NUMBERS = {"type": "array", "items": {"enum": ["alpha beta"]}, "minItems": 6, "maxItems": 6}
DEADLY = {"grammar": 'root ::= "a" [z-a]'}
HANGING = {"grammar": 'root ::= a root "x" | "y"\na ::= b\nb ::= "z" |'}
CALM = {}  # answers that nothing disturbed, by request


@pytest.fixture(scope="module")
def pool(fetched):
    models = {
        "chat": chat_model(preload=True),
        "pair": chat_model(replicas=2),
        "trusting": chat_model(validate=False),
        "mortal": chat_model(validate=False, llama_build=9222),  # newer builds survive DEADLY
    }
    for model in models.values():
        model["args"] += ["--batch-size", "32"]  # on a busy machine, a whole prompt may outlast the stall
    with Served({"models": models}) as served:
        yield served


@pytest.fixture
def impatient(pool):
    pool.reconfigure(pool.config | {"timeouts": {"stall": 4}})
    yield pool
    pool.reconfigure(pool.config | {"timeouts": {}})


def undisturbed(served, path, body):
    """Loads the model. They are all the starter, so each answer is generated only once."""
    served.post("/tokenize", {"model": body["model"], "content": ""}).raise_for_status()
    key = path, json.dumps(body | {"model": None})
    if key not in CALM:
        CALM[key] = stream(served, path, body)
    return CALM[key]


def disturbed(served, path, body, number=signal.SIGKILL):
    calm = undisturbed(served, path, body)
    resumes = served.metric("resumes_total")
    answer = stream(served, path, body, after=6, then=lambda: served.signal_busy(body["model"], number))
    assert answer.done and not answer.error, answer.error
    assert (answer.text, answer.calls, answer.finish) == (calm.text, calm.calls, calm.finish)
    assert len(answer.ids) <= 1
    assert served.metric("resumes_total") == resumes + 1
    return calm, answer


@pytest.mark.parametrize(("path", "body"), [(CHAT, RECITE | {"max_tokens": 40}), ("/v1/completions", RAW)])
def test_the_answers_that_tests_compare_have_no_near_tie(pool, path, body):
    (choice,) = pool.post(path, body | {"n_probs": 2}).json()["choices"]
    ranks = [token["top_logprobs"] for token in choice["logprobs"]["content"]]
    assert len(ranks) == body["max_tokens"]
    assert min(first["logprob"] - second["logprob"] for first, second in ranks) > 0.7


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("model", ["chat", "pair"])
def test_a_stream_outlives_its_backend(impatient, model, number):
    calm, answer = disturbed(impatient, CHAT, RECITE | {"model": model}, number)
    for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert answer.usage[key] == calm.usage[key]
    assert impatient.metric("backend_restarts_total", model=model, reason="outside")
    assert not impatient.metric("quarantines_total", model=model)


@pytest.mark.parametrize("path", ["/v1/completions", "/completion"])
def test_a_raw_completion_continues(pool, path):
    disturbed(pool, path, RAW)


def test_constrained_output_goes_on_under_the_rest_of_its_schema(pool):
    unfenced = [["`" * count, -100] for count in (1, 2, 3)]  # a fence is not sent, so no prefill has it
    body = chat(json_schema=NUMBERS, max_tokens=80, cache_prompt=False, logit_bias=unfenced)
    _, answer = disturbed(pool, CHAT, body)
    assert json.loads(answer.text) == ["alpha beta"] * 6


def test_a_tool_call_is_held_until_it_is_whole(pool):
    parameters = {"type": "object", "properties": {"words": NUMBERS}, "required": ["words"]}
    tools = [{"type": "function", "function": {"name": "say", "parameters": parameters}}]
    body = chat("Call the say tool.", tools=tools, tool_choice="required", parallel_tool_calls=False)
    generated, retries = pool.metric("generated_tokens_total"), pool.metric("retries_total")
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(stream, pool, CHAT, body | {"max_tokens": 120})
        until(lambda: pool.metric("generated_tokens_total") > generated + 2)
        pool.signal_busy("chat")
    ((name, arguments),) = (answer := pending.result()).calls.values()
    assert (answer.finish, name, json.loads(arguments)) == (
        "tool_calls",
        "say",
        {"words": ["alpha beta"] * 6},
    )
    assert pool.metric("retries_total") == retries + 1


def test_a_plain_request_is_retried(pool):
    calm = read(pool.post(CHAT, RECITE))
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(pool.post, CHAT, RECITE)
        pool.signal_busy("chat")
        assert read(pending.result()).text == calm.text != ""


@pytest.mark.parametrize(
    ("model", "poison"), [("mortal", DEADLY), ("trusting", HANGING)], ids=["crash", "stall"]
)
def test_a_poison_request_is_quarantined_and_its_neighbour_is_served(impatient, model, poison):
    served, body = impatient, chat(model=model, max_tokens=8, **poison)
    innocent = RECITE | {"model": model}
    calm = undisturbed(served, CHAT, innocent)
    with ThreadPoolExecutor() as threads:
        pending = []
        neighbour = stream(
            served, CHAT, innocent, 2, lambda: pending.append(threads.submit(served.post, CHAT, body))
        )
        assert read(pending[0].result()).code == "request_quarantined"
    assert (neighbour.text, neighbour.error) == (calm.text, None)
    before = until(lambda: served.pids(model))
    assert read(served.post(CHAT, body | {"stream": True})).code == "request_quarantined"
    assert read(served.post(CHAT, innocent | {"max_tokens": 1})).status == 200
    assert served.pids(model) == before


def test_a_backend_that_is_told_to_stop_blames_nobody(impatient):
    stalls = impatient.metric("backend_restarts_total", reason="stall")
    disturbed(impatient, CHAT, RECITE, signal.SIGTERM)
    assert impatient.metric("backend_restarts_total", reason="stall") == stalls


@pytest.mark.parametrize(("keys", "patience"), [(0, 2.5), (15_000, 0.3)], ids=["leaves late", "slow to read"])
def test_a_poison_request_is_quarantined_although_its_client_never_waits(impatient, keys, patience):
    served, body = impatient, chat("Once more.", model="trusting", max_tokens=8, stream=True, **HANGING)
    body |= {f"k{at}": 1 for at in range(keys)}

    def leave_early():
        """Each time, the client leaves before the stall is declared."""
        served.post("/tokenize", {"model": "trusting", "content": ""})
        restarts = served.metric("backend_restarts_total", model="trusting")
        with pytest.raises(httpx.TimeoutException):
            served.post(CHAT, body, timeout=patience)
        until(lambda: served.metric("backend_restarts_total", model="trusting") > restarts)

    quarantines = served.metric("quarantines_total")
    leave_early()
    leave_early()
    until(lambda: served.metric("quarantines_total") > quarantines)
    assert read(served.post(CHAT, body)).code == "request_quarantined"
