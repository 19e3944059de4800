"""A model's `defaults` and `overrides`: a body in and a body out, and their faults in a config."""

import pytest
from pydantic import ValidationError

from gateway.config.settings import Settings
from gateway.request.presets import with_defaults, with_overrides

USER, OURS, THEIRS = (
    {"role": role, "content": text}
    for role, text in (("user", "Hi"), ("system", "Ours"), ("developer", "Theirs"))
)
ON, OFF = ({"chat_template_kwargs": {"enable_thinking": each}} for each in (True, False))
NO_ARGUMENTS = {"chat_template_kwargs": {}}


@pytest.mark.parametrize(
    ("request_says", "preset", "as_default", "as_override"),
    [
        ({}, {"top_k": 1}, {"top_k": 1}, {"top_k": 1}),
        ({"top_k": None}, {"top_k": 1}, {"top_k": 1}, {"top_k": 1}),
        ({"top_k": 0}, {"top_k": 1}, {"top_k": 0}, {"top_k": 1}),
        ({"n_predict": 9}, {"max_tokens": 5}, {"n_predict": 9}, {"max_tokens": 5}),
        ({"tokens_carried": 2}, {"max_tokens": 5}, *[{"tokens_carried": 2, "max_tokens": 3}] * 2),
        (ON, {"reasoning_effort": "none"}, ON, NO_ARGUMENTS | {"reasoning_effort": "none"}),
        (
            {"reasoning_effort": "high"},
            OFF,
            NO_ARGUMENTS | {"reasoning_effort": "high"},
            OFF | {"reasoning_effort": "high"},
        ),
        ({}, {"system": "Ours"}, *[{"messages": [OURS, USER]}] * 2),
        (
            {"messages": [THEIRS, USER]},
            {"system": "Ours"},
            {"messages": [THEIRS, USER]},
            {"messages": [OURS, USER]},
        ),
    ],
)
def test_a_default_yields_to_the_request_and_an_override_does_not(
    request_says, preset, as_default, as_override
):
    body = {"messages": [USER]}
    assert with_defaults(body | request_says, preset, True) == body | as_default
    assert with_overrides(body | request_says, preset, True) == body | as_override


def test_a_raw_prompt_gets_no_system_message():
    assert with_overrides({"prompt": "a"}, {"system": "Ours", "top_k": 1}, False) == {
        "prompt": "a",
        "top_k": 1,
    }


def settings(**models):
    return Settings.model_validate({"models": {"a": {"source": "a.gguf"}} | models})


def test_a_preset_may_be_typed_in_any_case():
    variant = {
        "base": "A",
        "overrides": {"Reasoning_Effort": False, "TOP_K": 1, "logit_bias": {7: -1}, "stop": None},
    }
    assert settings(b=variant).models["b"].overrides == {
        "reasoning_effort": "none",
        "top_k": 1,
        "logit_bias": {"7": -1},
    }


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ({"b": {"base": "a", "defaults": {"temprature": 1}}}, "did you mean `temperature`"),
        ({"b": {"base": "a", "defaults": {"min_p": 7}}}, "from 0 to 1"),
        ({"b": {"base": "a", "overrides": {"reasoning_effort": "utmost"}}}, "must be none, minimal"),
        ({"b": {"base": "a", "overrides": {"system": 7}}}, "must be a string"),
        ({"b": {"base": "a", "slots": 2}}, "set `slots` on `a`"),
        ({"b": {"base": "c"}}, "`c` is no model"),
        ({"b": {"base": "a"}, "c": {"base": "b"}}, "`b` is no model"),
        ({"b": {"base": "a", "fallback": ["c"]}}, "no model `c`"),
        (
            {"b": {"base": "a", "fallback": ["C"]}, "c": {"base": "a", "fallback": ["b"]}},
            "circle: . -> . -> .",
        ),
    ],
)
def test_a_fault_is_named_when_the_config_is_read(models, words):
    with pytest.raises(ValidationError, match=words):
        settings(**models)
