"""OpenAI's Python SDK, on chat, structured output, tools and embeddings."""

import math
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.answers import RECITAL

ASK = {"model": "chat", "messages": [{"role": "user", "content": "Describe Paris."}], "temperature": 0}


class Country(BaseModel):
    country: Literal["France", "Italy"]


class City(Country):
    postcode: str = Field(pattern=r"^\d{5}$")  # llama-server alone drops a whole schema that holds `\d`


@pytest.fixture
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_stream_adds_up_to_the_plain_answer(client):
    ask = ASK | {"messages": [{"role": "user", "content": RECITAL}], "max_completion_tokens": 5}
    plain = client.chat.completions.create(**ask)
    counted = {"stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**ask, stream=True, **counted)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == plain.choices[0].finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (plain.usage.prompt_tokens, 5)


def test_parse_gives_a_pydantic_model(client):
    assert isinstance(
        client.chat.completions.parse(**ASK, response_format=City).choices[0].message.parsed, City
    )


def test_parse_raises_for_an_answer_that_was_cut(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**ASK, response_format=City, max_tokens=3)


def test_a_named_tool_is_called_and_its_result_is_taken(client):
    ask = ASK | {"messages": [{"role": "user", "content": "Call the locate tool."}]}
    tools = [openai.pydantic_function_tool(Country, name="locate")]
    choice = {"type": "function", "function": {"name": "locate"}}
    with client.chat.completions.stream(**ask, tools=tools, tool_choice=choice, max_tokens=80) as stream:
        answer = stream.get_final_completion().choices[0]
    (call,) = answer.message.tool_calls
    assert answer.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Country)

    result = {"role": "tool", "tool_call_id": call.id, "content": "found"}
    history = [*ask["messages"], answer.message, result]
    assert (
        client.chat.completions.create(**ASK | {"messages": history}, max_tokens=2).choices[0].message.content
    )


def test_embeddings_put_like_texts_together(client):
    answer = client.embeddings.create(model="embed", input=["a cat", "a kitten", "the stock market"])
    cat, kitten, market = (row.embedding for row in answer.data)
    assert len(cat) == 384 and math.dist(cat, kitten) < math.dist(cat, market)


def test_models_are_listed_and_found_by_alias(client):
    assert {model.id for model in client.models.list()} == {"chat", "embed", "rerank"}
    assert client.models.retrieve("gpt-4o-mini").id == "chat"


def test_an_error_carries_its_code_and_field(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**ASK, extra_body={"grammar": "root ::= missing"})
    assert (raised.value.code, raised.value.param) == ("invalid_grammar", "grammar")
