"""One table for every API, streaming and not: its own SDK raises, or gets the whole answer.

The kills hit all the table's requests at once, on one backend with a slot for each.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import anthropic
import ollama
import openai
import pytest

from tests.support.served import CHAT, ONE_THREAD, Served, until

KEY = "secret"
COUNTING = "1, 2, 3, 4, 5, 6,"  # so sure of its next token that neither batching nor a prefill changes it
COUNTED = "".join(f" {number}," for number in range(7, 20))  # a token for each character
IMPOSSIBLE = {"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}


@dataclass
class Request:
    url: str
    stream: bool
    model: str = "chat"
    key: str = KEY
    prompt: str = COUNTING
    schema: dict | None = None
    tokens: int = 3
    texts: list = field(default_factory=list)  # as they arrive

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]

    def openai(self, create, **fields):
        with openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0) as client:
            headers = {} if self.key else {"Authorization": openai.omit}
            answer = create(client)(
                model=self.model, stream=self.stream, temperature=0, extra_headers=headers, **fields
            )
            yield from answer if self.stream else [answer]

    def ollama(self, method, **fields):
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        options = {"temperature": 0, "num_predict": self.tokens}
        with ollama.Client(self.url, headers=headers) as client:
            answer = method(
                client, self.model, stream=self.stream, format=self.schema, options=options, **fields
            )
            yield from answer if self.stream else [answer]


# Each client adds the text to `request.texts`, and returns whether it was told of the token limit.


def openai_chat(request):
    wrapper = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    fields = {"messages": request.messages, "response_format": wrapper if request.schema else openai.omit}
    for part in request.openai(
        lambda client: client.chat.completions.create, max_tokens=request.tokens, **fields
    ):
        choice = part.choices[0]
        request.texts.append((choice.delta if request.stream else choice.message).content or "")
    return choice.finish_reason == "length"


def openai_completions(request):
    fields = {"prompt": request.prompt, "extra_body": {"json_schema": request.schema}}
    for part in request.openai(lambda client: client.completions.create, max_tokens=request.tokens, **fields):
        request.texts.append(part.choices[0].text)
    return part.choices[0].finish_reason == "length"


def openai_responses(request):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": request.schema}}
    fields = {"input": request.prompt, "text": text if request.schema else openai.omit}
    for part in request.openai(
        lambda client: client.responses.create, max_output_tokens=request.tokens, **fields
    ):
        if not request.stream:
            request.texts.append(part.output_text)
        elif part.type == "response.output_text.delta":
            request.texts.append(part.delta)
    return (part.response if request.stream else part).status == "incomplete"


def anthropic_messages(request):
    fields = {
        "model": request.model,
        "messages": request.messages,
        "max_tokens": request.tokens,
        "tools": [{"name": "answer", "input_schema": request.schema}] if request.schema else anthropic.omit,
        "extra_body": {"temperature": 0},
        "extra_headers": {} if request.key else dict.fromkeys(("X-Api-Key", "Authorization"), anthropic.omit),
    }
    with anthropic.Anthropic(base_url=request.url, api_key=request.key or "none", max_retries=0) as client:
        if request.stream:
            with client.messages.stream(**fields) as events:
                request.texts.extend(events.text_stream)
                message = events.get_final_message()
        else:
            message = client.messages.create(**fields)
            request.texts.extend(block.text for block in message.content)
    return message.stop_reason == "max_tokens"


def ollama_chat(request):
    for part in request.ollama(ollama.Client.chat, messages=request.messages):
        request.texts.append(part.message.content)
    return part.done_reason == "length"


def ollama_generate(request):
    for part in request.ollama(ollama.Client.generate, prompt=request.prompt):
        request.texts.append(part.response)
    return part.done_reason == "length"


def llama_cpp(request):
    """llama.cpp has no SDK for its own route, but OpenAI's reads its events and raises for its errors."""
    body = {"prompt": request.prompt, "json_schema": request.schema, "n_predict": request.tokens}

    def post(client, extra_headers, **fields):
        options, parts = {"headers": extra_headers}, openai.Stream[object]
        where = f"{request.url}/completion"
        return client.post(
            where,
            body=body | fields,
            cast_to=object,
            options=options,
            stream=request.stream,
            stream_cls=parts,
        )

    for part in request.openai(lambda client: partial(post, client)):
        request.texts.append(part["content"])
    return part["stop_type"] == "limit"


CLIENTS = (openai_chat, openai_completions, openai_responses, anthropic_messages)
CLIENTS += (ollama_chat, ollama_generate, llama_cpp)
ROWS = list(product(CLIENTS, (False, True)))
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for text completions
SDK_ERRORS = (openai.APIError, anthropic.APIError, ollama.ResponseError)
every_api = pytest.mark.parametrize(
    "row", ROWS, ids=[f"{client.__name__}-{'stream' if stream else 'whole'}" for client, stream in ROWS]
)


@pytest.fixture(scope="module")
def served(fetched, tmp_path_factory):
    """Its template is the bare text, so that every API puts the same prompt to the model."""
    folder = tmp_path_factory.mktemp("every-api")
    (folder / "bare.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    (folder / "doomed.gguf").symlink_to(fetched[CHAT])
    args = [*ONE_THREAD, "--chat-template-file", str(folder / "bare.jinja")]
    model = {"context": 512, "slots": len(ROWS), "args": args}
    models = {"chat": model | {"source": CHAT}, "doomed": model | {"source": str(folder / "doomed.gguf")}}
    config = {"models": models, "api_keys": [{"key": KEY, "admin": True}], "open": ["slots"]}
    with Served(config, key=KEY) as gateway:
        yield gateway


def killed(served, model, after_first_token, then=lambda: None):
    """For each row, its request and how that ended. The backend is frozen until all of them are on it."""
    served.post("/tokenize", {"model": model, "content": ""}).raise_for_status()
    (pid,) = served.pids(model)
    tokens = 20 if after_first_token else 3
    requests = {row: Request(served.url, row[1], model, tokens=tokens) for row in ROWS}

    def all_are_answering():
        slots = served.http.get("/slots", params={"model": model}).json()
        begun = all(slot["is_processing"] and slot["next_token"][0]["n_decoded"] > 1 for slot in slots)
        return begun and all(any(each.texts) for each in requests.values() if each.stream)

    with ThreadPoolExecutor(len(ROWS)) as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            endings = {row: threads.submit(row[0], request) for row, request in requests.items()}
            until(lambda: served.model(model)["busy"] == len(ROWS))
            if after_first_token:
                os.kill(pid, signal.SIGCONT)
                until(all_are_answering)
            then()
        finally:
            os.kill(pid, signal.SIGKILL)
    return {row: (requests[row], endings[row]) for row in ROWS}


@pytest.fixture(scope="module", params=["before the first token", "after the first token"])
def recovered(request, served):
    def disturbed():
        return served.metric("retries_total", model="chat") + served.metric("resumes_total", model="chat")

    before = disturbed()
    endings = killed(served, "chat", request.param.startswith("after"))
    assert disturbed() - before >= len(ROWS), "some requests had ended before the kill"
    return endings


@pytest.fixture(scope="module")
def lost(served):
    """The model's file is gone, so the backend cannot come back."""
    return killed(
        served, "doomed", True, then=partial(os.unlink, served.config["models"]["doomed"]["source"])
    )


@every_api
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        pytest.param({"schema": IMPOSSIBLE}, 422, "(?i)no value|unsatisfiable", id="bad constraint"),
        pytest.param(
            {"prompt": "cat dog " * 300}, 400, r"too long: 60\d tokens > 511 maximum", id="overflow"
        ),
        pytest.param({"model": "chta"}, 404, "the nearest is .?'chat", id="unknown model"),
        pytest.param({"key": ""}, 401, "an API key is required", id="missing key"),
    ],
)
def test_a_refusal_raises_before_any_text(served, row, fault, status, words):
    client, stream = row
    request = Request(served.url, stream, **fault)
    with pytest.raises(SDK_ERRORS, match=words) as raised:
        client(request)
    assert (raised.value.status_code, request.texts) == (status, [])


@every_api
def test_a_killed_backend_costs_no_part_of_the_answer(recovered, row):
    request, ending = recovered[row]
    assert ending.result() is True
    assert "".join(request.texts).strip() == COUNTED[: request.tokens].strip()


@every_api
def test_an_answer_that_cannot_be_finished_raises(lost, row):
    request, ending = lost[row]
    with pytest.raises(SDK_ERRORS, match="failed to load"):
        ending.result()
    assert any(request.texts) == request.stream
