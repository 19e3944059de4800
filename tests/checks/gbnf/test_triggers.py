import pytest

from gateway.checks.triggers import check_triggers, overruns, read_triggers
from gateway.core.errors import Code, GatewayError

GRAMMAR = 'root ::= "<call>" [ \\n]* "{" [^}]* "}" | "[CALL]" .+'


def check(*triggers: object, **fields: object) -> None:
    body = {"grammar": GRAMMAR, "grammar_lazy": True, "grammar_triggers": list(triggers), **fields}
    check_triggers(read_triggers(body, 1000), GRAMMAR)


@pytest.mark.parametrize(
    ("kind", "value", "code"),
    [
        (1, "<call>", None),
        (2, r"<call>|\[CALL\]", None),
        (2, r"<call>[ \n]*\{", None),
        (2, r"(?:^|\n)(<call>)(?=\s|\{)", None),
        (3, r"[\s\S]*?(<call>)", None),
        (3, r"(?:<think>[\s\S]*?</think>\s*)?(\[CALL\])[\s\S]*", None),
        *((2, bad, Code.INVALID_REQUEST) for bad in ["([", "a)", "*a", "a{2,1}", "a{", "[z-a]", "\\", "^*a"]),
        *((2, bad, Code.INVALID_REQUEST) for bad in ["(?<=a)b", "(?i)a", r"(a)\1", "(" * 400 + ")" * 400]),
        (2, "(?:.*)*(<call>)", Code.UNSAFE_GRAMMAR),
        (2, "(?:a+)+(<call>)", Code.UNSAFE_GRAMMAR),
        (2, "(?:ab|ab)*(<call>)", Code.UNSAFE_GRAMMAR),
        (2, "(?:.?){30}(<call>)", Code.UNSAFE_GRAMMAR),
        (2, ".?" * 30 + "(<call>)", Code.UNSAFE_GRAMMAR),
        (2, "(?:|)" * 30 + "(<call>)", Code.UNSAFE_GRAMMAR),
        (2, ".*.*.*.*(<call>)", Code.UNSAFE_GRAMMAR),
        (2, "(?:a{999}){999}(<call>)", Code.UNSAFE_GRAMMAR),
        (1, "Action:", Code.UNSAFE_GRAMMAR),  # text that the grammar does not take
        (2, ".", Code.UNSAFE_GRAMMAR),
        (2, "(?:<call>)?", Code.UNSAFE_GRAMMAR),
        (2, "<call>|<tool>", Code.UNSAFE_GRAMMAR),
        (3, r"[\s\S]*<call>", Code.UNSAFE_GRAMMAR),
        (1, "", Code.INVALID_REQUEST),
        (4, "<call>", Code.INVALID_REQUEST),
        (True, "<call>", Code.INVALID_REQUEST),
        (1, 7, Code.INVALID_REQUEST),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_trigger_passes_only_if_it_is_valid_fast_and_fits_the_grammar(kind, value, code):
    try:
        check({"type": kind, "value": value})
    except GatewayError as error:
        assert (error.code, error.details["param"]) == (code, "grammar_triggers"), error
    else:
        assert code is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"grammar_triggers": []}, "grammar_triggers"),
        ({"grammar_triggers": "<call>"}, "grammar_triggers"),
        ({"grammar_triggers": ["<call>"]}, "grammar_triggers"),
        ({"grammar_triggers": [{"type": 0, "value": "<call>", "token": 1000}]}, "grammar_triggers"),
        ({"grammar_lazy": "yes"}, "grammar_lazy"),
        ({"preserved_tokens": [7]}, "preserved_tokens"),
    ],
)
def test_a_malformed_field_is_named(fields, param):
    with pytest.raises(GatewayError) as caught:
        check({"type": 1, "value": "<call>"}, **fields)
    assert (caught.value.code, caught.value.details["param"]) == (Code.INVALID_REQUEST, param)


def test_tokens_that_run_past_a_trigger_into_rejected_text_are_found():
    harmless = [">", "<call>", ">\n", "l>{", '">x', "call", "x<call> {"]
    deadly = [">x", "all>\n!", "<call><", "a<call>b"]
    pieces = harmless + deadly
    assert [pieces[token] for token in overruns(["<call>"], GRAMMAR, pieces)] == deadly
