"""Requests that pass every simple check, and abort a bare llama-server 9222."""

import pytest

from tests.support.answers import read

LAZY = {"grammar": 'root ::= "hel" "!"', "grammar_lazy": True, "logit_bias": [["hello", 60], ["hel", 30]]}
YES = {"grammar": 'root ::= "yes"'}
KILLS = {
    "token runs past a trigger": (LAZY | {"grammar_triggers": [{"type": 2, "value": "hel"}]}, "hel!"),
    "text begins a token": ({"grammar": 'root ::= " " <[260]>', "logit_bias": [[260, 50]]}, "unsafe_grammar"),
    "infill ends a grammar": (
        YES | {"grammar": "root ::= [0-9]{9}", "samplers": "kti", "temperature": 99},
        "invalid_request",
    ),
    "xtc picks a forbidden token": (YES | {"samplers": "x", "xtc_probability": 1, "xtc_threshold": 0}, "yes"),
    "dry forbids the only token": (
        {"prompt": "0" * 30, "grammar": 'root ::= "000"', "dry_multiplier": 1000, "dry_base": 1000},
        "000",
    ),
    "sampling on the backend": (
        {"backend_sampling": True, "n_probs": 1, "post_sampling_probs": True, "top_k": 100_000}
        | {"logit_bias": [["hello", 10_000]], "n_predict": 2},
        "hellohello",
    ),
    "budget forces a token": (
        {"grammar": 'root ::= "12"', "reasoning_budget_tokens": 0}
        | {"reasoning_budget_start_tag": "1", "reasoning_budget_end_tag": "x"},
        "invalid_request",
    ),
}


def complete(gateway, fields):
    return read(
        gateway.post("/completion", {"model": "chat", "prompt": "Hi", "n_predict": 5, "seed": 1} | fields)
    )


@pytest.mark.parametrize("name", KILLS)
@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_a_deadly_request_is_refused_or_made_harmless(request, build, name):
    gateway = request.getfixturevalue(build)
    fields, expected = KILLS[name]
    if build == "gateway" and "post_sampling_probs" in fields:
        expected = "invalid_request"  # it speculates, and drafted tokens have none
    pids = gateway.pids("chat")
    answer = complete(gateway, fields)
    assert (answer.code or answer.text) == expected
    assert gateway.pids("chat") == pids


@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_a_trigger_starts_the_grammar_at_its_first_group(build, request):
    served = request.getfixturevalue(build)
    fields = {"grammar": 'root ::= "the!"', "grammar_lazy": True, "logit_bias": [[" the", 60]]}
    pids = served.pids("chat")
    answer = complete(served, fields | {"grammar_triggers": [{"type": 2, "value": r"(?:^|\s)(the)"}]})
    assert (answer.code or answer.text) == " the!"
    assert served.pids("chat") == pids


def test_a_control_token_cannot_stand_in_for_text(gateway):
    """Token 1 is twelve characters to a grammar, and none in the answer."""
    answer = complete(gateway, {"grammar": "root ::= [^x]{12}", "n_predict": 13, "logit_bias": [[1, 50]]})
    assert (len(answer.text), answer.finish) == (12, "stop"), answer.error
