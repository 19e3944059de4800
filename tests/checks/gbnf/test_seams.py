import pytest

from gateway.checks.gbnf.seams import check_seams
from gateway.core.errors import Code, GatewayError

PIECES = {1: " the", 2: "a"}


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= " " <[1]>',
        'root ::= "x t" "!"? <[1]>',
        "root ::= [^e]* <[1]>",
        "root ::= .{0,9} </think>",
        "root ::= c c </think>\nc ::= .",
        'root ::= (word " ")+\nword ::= [a-z] | <[1]>',
        'root ::= lead tail\nlead ::= "<" | "b"\ntail ::= nothing <think>\nnothing ::= "z" |',
    ],
)
def test_a_token_that_the_text_before_it_can_begin_is_refused(grammar):
    with pytest.raises(GatewayError) as caught:
        check_seams(grammar, PIECES)
    assert caught.value.code is Code.UNSAFE_GRAMMAR
    assert grammar.split("\n")[caught.value.details["line"] - 1][caught.value.details["column"] - 1] == "<"


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "x" <[1]> <[1]>',
        'root ::= "t" <[1]>',
        'root ::= " the" <[1]>',
        'root ::= "a" <[2]>',
        "root ::= <think> [^<]* </think>",
        "root ::= <think> .* </think>",
        'root ::= (c | "\\n")+ </think>\nc ::= [^\\n]',
        'root ::= "x"\nunused ::= " " <[1]>',
    ],
)
def test_other_neighbours_pass(grammar):
    assert check_seams(grammar, PIECES) is None
