"""LiteLLM as a client, through each of its providers that can be pointed at the gateway."""

import importlib
from itertools import product

import pytest

STORY = [{"role": "user", "content": "Tell me a long story that begins: Once upon a time there was"}]
LONG = [{"role": "user", "content": "apples and oranges " * 400}]
BASES = {
    "openai": "/v1",
    "openai/responses": "/v1",
    "text-completion-openai": "/v1",
    "hosted_vllm": "/v1",
    "llamafile": "/v1",
    "anthropic": "",
    "ollama": "",
    "ollama_chat": "",
}
ROWS = list(product(BASES, (False, True)))
# On these LiteLLM has no path to ContextWindowExceededError, whatever a server says.
UNMAPPED = {*product(("ollama", "ollama_chat"), (False, True)), ("text-completion-openai", True)}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:.*ReadOnly")


@pytest.fixture(scope="module")
def litellm(puppet_gateway):
    with pytest.MonkeyPatch.context() as patch:
        # Otherwise it downloads these tables, and asks Ollama's default port about a model.
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
        patch.setenv("OLLAMA_API_BASE", puppet_gateway.url)
        yield importlib.import_module("litellm")


@pytest.fixture
def complete(litellm, puppet_gateway):
    def run(provider, messages, stream):
        base = puppet_gateway.url + BASES[provider]
        where = {"model": f"{provider}/chat", "api_base": base, "api_key": "unused"}
        answer = litellm.completion(**where, messages=messages, stream=stream, max_tokens=3, temperature=0)
        return litellm.stream_chunk_builder(list(answer)) if stream else answer

    return run


@pytest.mark.parametrize(("provider", "stream"), ROWS)
def test_an_answer_arrives_and_says_that_it_was_cut(complete, provider, stream):
    (choice,) = complete(provider, STORY, stream).choices
    assert choice.message.content
    assert choice.finish_reason == ("stop" if provider == "ollama" else "length")  # that one never reads it


@pytest.mark.parametrize(("provider", "stream"), ROWS)
def test_an_overflow_is_recognised_wherever_litellm_looks_for_one(litellm, complete, provider, stream):
    with pytest.raises(Exception, match="prompt is too long") as raised:
        complete(provider, LONG, stream)
    recognised = isinstance(raised.value, litellm.ContextWindowExceededError)
    assert recognised == ((provider, stream) not in UNMAPPED)


def test_it_learns_the_context_and_tool_support_from_ollamas_route(litellm, puppet_gateway):
    info = litellm.get_model_info("ollama_chat/chat", api_base=puppet_gateway.url)
    assert (info["max_input_tokens"], info["supports_function_calling"]) == (1024, True)
