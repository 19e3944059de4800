"""A real model that sees, through every API. The backend's prompt cache spares it most of the looking."""

import pytest

from tests.support.answers import read
from tests.support.models.vision import QUESTION, VISION, png_base64, png_url, vision_model
from tests.support.served import Served, until

CHAT = "/v1/chat/completions"
GREEDY = {"model": "eyes", "temperature": 0}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = {
        "eyes": vision_model(tmp_path_factory.mktemp("vision")),
        "whole": {"source": VISION, "context": 2048, "slots": 1},
    }
    with Served({"models": models}) as served:
        yield served


def chat(colour, text=QUESTION, images=1):
    image = {"type": "image_url", "image_url": {"url": png_url(colour)}}
    messages = [{"role": "user", "content": [*[image] * images, {"type": "text", "text": text}]}]
    return GREEDY | {"messages": messages, "max_tokens": 4}


def block(colour):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": png_base64(colour)},
    }


def answer(served, path, body):
    response = served.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def test_every_api_shows_the_model_the_image_and_counts_it(served):
    counted = answer(served, f"{CHAT}/input_tokens", chat("red"))["input_tokens"]
    assert counted > answer(served, f"{CHAT}/input_tokens", chat("red", images=0))["input_tokens"] + 8
    said = answer(served, CHAT, chat("red"))
    results = [(said["choices"][0]["message"]["content"], said["usage"]["prompt_tokens"])]

    parts = [{"type": "input_image", "image_url": png_url("red")}, {"type": "input_text", "text": QUESTION}]
    body = GREEDY | {"input": [{"role": "user", "content": parts}], "max_output_tokens": 4}
    said = answer(served, "/v1/responses", body)
    results.append((said["output"][0]["content"][0]["text"], said["usage"]["input_tokens"]))

    body = GREEDY | {
        "messages": [{"role": "user", "content": [block("red"), {"type": "text", "text": QUESTION}]}]
    }
    said = answer(served, "/v1/messages", body | {"max_tokens": 4})
    tokens = said["usage"]["input_tokens"] + said["usage"]["cache_read_input_tokens"]
    results.append((said["content"][0]["text"], tokens))
    assert answer(served, "/v1/messages/count_tokens", body)["input_tokens"] == counted

    messages = [{"role": "user", "content": QUESTION, "images": [png_base64("red")]}]
    options = {"temperature": 0, "num_predict": 4}
    said = answer(
        served, "/api/chat", {"model": "eyes", "messages": messages, "options": options, "stream": False}
    )
    results.append((said["message"]["content"], said["prompt_eval_count"]))

    assert [(text.strip(" .").lower(), tokens) for text, tokens in results] == [("red", counted)] * 4


def test_the_model_sees_an_image_in_a_tool_result(served):
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "view", "input": {}}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": [block("red")]},
                {"type": "text", "text": QUESTION},
            ],
        },
    ]
    said = answer(served, "/v1/messages", GREEDY | {"messages": messages, "max_tokens": 8})
    assert "red" in said["content"][0]["text"].lower()
    messages[2]["content"][0]["content"] = [block("blue")]  # the coarse projector is sure only of red
    said = answer(served, "/v1/messages", GREEDY | {"messages": messages, "max_tokens": 2})
    assert "red" not in said["content"][0]["text"].lower()
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "c1", "name": "view", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [{"type": "input_image", "image_url": png_url("red")}],
        },
        {"role": "user", "content": QUESTION},
    ]
    said = answer(served, "/v1/responses", GREEDY | {"input": items, "max_output_tokens": 8})
    assert "red" in said["output"][0]["content"][0]["text"].lower()


def test_the_repository_alone_gives_a_model_that_sees(served):
    def capabilities():
        return served.http.get("/v1/models/whole").json()["capabilities"]

    assert until(lambda: "vision" in capabilities())
    assert answer(served, f"{CHAT}/input_tokens", chat("red") | {"model": "whole"})["input_tokens"] > 2 * 64
    assert capabilities() == ["completion", "vision"]


def test_images_alone_can_overflow_the_context(served):
    body = chat("green", images=8)
    counted = answer(served, f"{CHAT}/input_tokens", body)["input_tokens"]
    error = read(served.post(CHAT, body)).error
    assert error["code"] == "context_length_exceeded" and "prompt is too long: " in error["message"]
    assert 0 <= counted - error["n_prompt_tokens"] < 8  # line breaks between images merge into one token


def test_a_broken_image_is_the_requests_fault(served):
    body = chat("red")
    body["messages"][0]["content"][0]["image_url"]["url"] = png_url("red")[:80]
    assert [served.post(path, body).status_code for path in (CHAT, f"{CHAT}/input_tokens")] == [400, 400]
    assert served.metric("backend_restarts_total") == 0
