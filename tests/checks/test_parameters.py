import math

import pytest

from gateway.checks.parameters import (
    MAX_BIAS,
    MAX_BIASES,
    MAX_WINDOW,
    biased_tokens,
    check_parameters,
    check_token_ids,
    with_banned,
)
from gateway.core.errors import Code, GatewayError
from gateway.dialects.responses import request as responses

GRAMMAR = {"grammar": 'root ::= "yes"'}
EDITOR = {"samplers": ["top_k", "top_p", "infill"]}  # what llama.vim sends


def checked(**body):
    return check_parameters(body)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *(
            ({name: value}, name)
            for name in ("mirostat", "n", "n_probs")
            for value in (-1, 1.5, "1", True, 9999)
        ),
        ({"temperature": 1e38}, "temperature"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"repeat_last_n": -2}, "repeat_last_n"),
        ({"ignore_eos": 1}, "ignore_eos"),
        ({"logprobs": 10**6}, "logprobs"),
        ({"stop": ["a", 1]}, "stop"),
        ({"chat_format": 99}, "chat_format"),
        ({"reasoning_budget_end_tag": "x"}, "reasoning_budget_end_tag"),
        ({"reasoning_budget_end_tags": ["x"]}, "reasoning_budget_end_tags"),
        (GRAMMAR | {"thinking_budget_tokens": 0}, "thinking_budget_tokens"),
        ({"logit_bias": [[1]]}, "logit_bias"),
        ({"logit_bias": {"1": True}}, "logit_bias"),
        ({"logit_bias": [[1, 1]] * (MAX_BIASES + 1)}, "logit_bias"),
        ({"logit_bias": [["y" * 1000, 1]] * 100}, "logit_bias"),
        ({"samplers": "tkt"}, "samplers"),
        *(({"samplers": order}, "samplers") for order in ("i", "ik", ["infill"], ["temperature", "infill"])),
        *((EDITOR | {"top_k": count}, "samplers") for count in (0, -1, 50_000)),
        (EDITOR | GRAMMAR, "samplers"),
        (EDITOR | {"json_schema": {}}, "samplers"),
        (EDITOR | {"response_format": {"type": "json_object"}}, "samplers"),
        (
            responses.translate(EDITOR | {"input": "a", "text": {"format": {"type": "json_object"}}}).body,
            "samplers",
        ),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_harmful_or_malformed_parameter_is_refused_by_name(body, param):
    with pytest.raises(GatewayError) as caught:
        checked(**body)
    assert (caught.value.code, caught.value.details["param"]) == (Code.INVALID_REQUEST, param)


@pytest.mark.parametrize(
    "body",
    [
        EDITOR,
        EDITOR | {"response_format": {"type": "text"}},
        GRAMMAR | {"temperature": 0.7, "dynatemp_range": 0.5, "mirostat": 2, "xtc_threshold": 0.1, "n": None},
        {"xtc_threshold": 0, "dry_multiplier": 0.8, "dry_penalty_last_n": -1, "thinking_budget_tokens": 0},
    ],
)
def test_ordinary_parameters_pass_unchanged(body):
    assert checked(**body) == body


def test_values_that_would_overflow_are_replaced_by_ones_that_mean_the_same():
    assert checked(repeat_last_n=2**31, temperature=1e-40, logit_bias={"1": False, "2": 1e38}) == {
        "repeat_last_n": MAX_WINDOW,
        "temperature": 0,
        "logit_bias": {"1": -MAX_BIAS, "2": MAX_BIAS},
    }


@pytest.mark.parametrize(("middle", "spread"), [(0.8, 0.8), (None, 2), (0, 1000), (-5, 1)])
def test_a_dynamic_temperature_stays_clear_of_zero_and_keeps_its_top(middle, spread):
    body = checked(temperature=middle, dynatemp_range=spread)
    assert body["temperature"] - body["dynatemp_range"] == pytest.approx(1e-3)
    top = (0.8 if middle is None else middle) + spread
    assert body["temperature"] + body["dynatemp_range"] == pytest.approx(max(top, 1e-3))


def test_under_a_grammar_xtc_cannot_pick_a_forbidden_token():
    assert checked(**GRAMMAR, xtc_threshold=0)["xtc_threshold"] > 0


@pytest.mark.parametrize("base", [1.01, 1.75, 1000])
def test_under_a_grammar_the_dry_penalty_stays_finite(base):
    window = checked(**GRAMMAR, dry_multiplier=1000, dry_base=base)["dry_penalty_last_n"]
    assert window > 0
    assert math.log10(1000 / 1e-4) + window * math.log10(base) < 38


@pytest.mark.parametrize("biases", [None, {"5": 1}, [[5, 1]]])
def test_a_ban_joins_the_biases_in_either_form(biases):
    body = with_banned(checked(logit_bias=biases), [7])
    assert biased_tokens(body) == [5] * bool(biases) + [7]


def test_trusted_input_is_checked_only_where_the_gateway_reads_it():
    check_parameters({"mirostat": 3}, all_of_them=False)
    with pytest.raises(GatewayError):
        check_parameters({"n": 0}, all_of_them=False)


@pytest.mark.parametrize("token", [-1, 100, 1.5, True])
def test_a_token_outside_the_vocabulary_is_refused(token):
    check_token_ids([0, 99, "text"], 100, "prompt")
    with pytest.raises(GatewayError, match="0 to 99"):
        check_token_ids([token], 100, "prompt")
