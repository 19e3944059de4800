import pytest

from gateway.checks.gbnf import lexer
from gateway.checks.gbnf.parser import parse
from gateway.core.errors import Code, GatewayError


def refusal(text: str) -> GatewayError:
    with pytest.raises(GatewayError) as caught:
        parse(lexer.clean(text))
    return caught.value


@pytest.mark.parametrize(
    ("text", "line", "column", "fix"),
    [
        ('root ::= "yes" | "no', 1, 18, "never closed"),
        ('root ::= answr\nanswer ::= "yes"', 1, 10, "Did you mean 'answer'?"),
        ('# note\nstart ::= "yes"', 2, 1, "root ::= start"),
        ("# nothing", 1, 1, "no rule 'root'"),
        ('root ::= my_rule\nmy_rule ::= "a"', 1, 12, "'-' in place of '_'"),
        ('my_rule ::= "a"', 1, 3, "'-' in place of '_'"),
        ('root = "a"', 1, 6, "'::='"),
        ("root ::= 'a'", 1, 10, "double quotes"),
        ('root ::= a\na ::= ("x" | "y"', 2, 7, "Add ')'"),
        ('root ::= "a" |\nb ::= "c"', 2, 3, "trailing '|'"),
        ('root ::= "a"\n  "b"', 2, 3, "span lines"),
        (r"root ::= [\d]", 1, 11, "[0-9]"),
        (r'root ::= "é\u12"', 1, 12, "4 hexadecimal digits"),
        ('root ::= "a"{,3}', 1, 13, "{2,5}"),
        ('root ::= ""*', 1, 12, "nothing to repeat"),
        ('root ::= "a"\0 junk', 1, 13, "U+0000"),
        ('root ::= "\ud800"', 1, 11, "U+D800"),
        ('\ufeffroot ::= a\r\n\r\na ::= "x" @\r\n', 3, 11, "'@'"),
    ],
)
def test_a_syntax_error_has_a_position_and_a_fix(text, line, column, fix):
    error = refusal(text)
    assert error.code is Code.INVALID_GRAMMAR
    assert error.details == {"param": "grammar", "line": line, "column": column}
    assert fix in error.message


def test_the_caret_stands_under_the_fault_in_a_short_printable_excerpt():
    text = "root ::=\t" + '"a" ' * 10_000 + '"\x1b[2J" @ ' + '"b" ' * 10_000
    _, source, caret = refusal(text).message.split("\n")
    assert source[caret.index("^")] == "@"
    assert source.isprintable() and len(source) < 130


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ('root ::= "a"\n  | "b"', "cannot start with '|'"),
        (r"root ::= [a\-z]", "unknown escape"),
        ('root ::= "a"{0,2000}', "under 2000 rules"),
        ('root ::= ("a"{0,50}){50}', "under 2000 rules"),
    ],
)
def test_syntax_that_builds_disagree_on_is_left_to_the_build(text, doubt):
    (found,) = parse(text).doubts
    assert doubt in found.problem
