"""Text that a model writes, and that a bare server would not show."""

import pytest

from tests.support.answers import chat, read

CHAT = "/v1/chat/completions"


def by_choice(answer):
    texts = {}
    for event in answer.events:
        for choice in event.get("choices", [event]):
            said = choice.get("delta") or choice.get("message") or choice
            texts[choice["index"]] = texts.get(choice["index"], "") + (
                said.get("content") or said.get("text") or ""
            )
    return [texts[index] for index in sorted(texts)]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_every_choice_keeps_the_text_that_was_held_back_for_a_stop_string(gateway, path):
    body = chat(prompt="Hi", grammar='root ::= "one two three four"', max_tokens=3, n=2, stream=True)
    body["logit_bias"] = [[word, 50] for word in ("one", " two", " three", " four")]
    answer = read(gateway.post(path, body | {"stop": [" two three X"]}))
    assert by_choice(answer) == ["one two three"] * 2
    assert len(answer.ids) <= 1


def test_each_prompt_keeps_its_own_held_text(gateway):
    body = {"prompt": ["1, 2, 3,", "1, 2,"], "temperature": 0, "max_tokens": 3, "stream": True}
    assert by_choice(read(gateway.post("/v1/completions", body | {"stop": ", x"}))) == [" 4,", " 3,"]


@pytest.mark.parametrize("fields", [{}, {"samples": []}])
def test_a_control_token_cannot_stand_in_for_a_grammars_text(gateway, fields):
    body = chat(
        grammar="root ::= [a-z<>|_]{12}", logit_bias=[[1, 100]], max_tokens=20, **fields
    )  # <|im_start|>
    answer = read(gateway.post(CHAT, body))
    assert (len(answer.text), answer.finish) == (12, "stop")
