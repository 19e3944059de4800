import itertools
import random

import pytest

from gateway.checks.gbnf import lexer, matches
from gateway.checks.gbnf.ambiguity import find_explosion
from gateway.checks.gbnf.factoring import factor
from gateway.checks.gbnf.hazards import Questions, Vocabulary, check_structure
from gateway.checks.gbnf.outline import Outline
from gateway.checks.gbnf.parser import parse
from gateway.checks.gbnf.review import review
from gateway.checks.gbnf.samples import match_samples
from gateway.core.errors import Code, GatewayError
from tests.support.grammars import ladder, well_formed

VOCABULARY = Vocabulary(1000, ids={"<think>": 5, "</think>": 6, "<end>": 2}, lacks=frozenset({2, "\x04"}))

HARMLESS = {
    "json": r"""
root ::= value
value ::= ("{" ws (pair ("," ws pair)*)? "}" | "[" ws (value ("," ws value)*)? "]" | text | number) ws
pair ::= text ws ":" ws value
text ::= "\"" ([^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)?
ws ::= | " " | "\n"{1,2} [ \t]{0,20}
""",
    "spaces": 'root ::= ws t ws ("+" ws t)*\nt ::= ws ("(" root ")" | [0-9]+) ws\nws ::= " "*',
    "dangling else": 'root ::= "if" root | "if" root "else" root | "x"',
    "a dangling tail under free text": 'root ::= "A" | (. | [a-z] "ab" | . root "ab")? | "yes"?',
    "words": 'root ::= ([a-z]+ " "?)+ "."',
    "bounded lines": 'root ::= line{1,5}\nline ::= [^\\n]{1,80} "\\n"?',
    "optional and empty": 'root ::= ws? "a" (ws "b"?){0,3}\nws ::= " "*',
    "a backwards range beside others": "root ::= [+-*/]",
    "a missing character beside others": r"root ::= [\x00-\x08]",
    "an unused dead end": 'root ::= "a"\nspare ::= [z-a] spare',
    "thinking": "root ::= <think> !</think>* </think> .+",
    "a thousand words": "root ::= " + " | ".join(f'"w{n:04}"' for n in range(1000)),
}

UNSAFE = {
    'root ::= a root "x" | "y"\na ::= b\nb ::= "z" |': ("root", "left recursion"),
    'root ::= "a"\nspare ::= spare "b" | "c"': ("spare", "left recursion"),
    'root ::= a\na ::= ("x"? ws)+\nws ::= " "*': ("a", "can be empty"),
    'root ::= "a"{5,2}': ("root", "{2,5}"),
    'root ::= "a" | "b" loop\nloop ::= "c" loop': ("loop", "never finish"),
    'root ::= "a" [z-a]': ("root", "no token can match"),
    r'root ::= "a\x00"': ("root", "no token can match"),
    r"root ::= [\uD800-\uDFFF]": ("root", "no token can match"),
    r'root ::= "\UFFFFFFFF"': ("root", "no token can match"),
    r"root ::= [^\x01-\U0010FFFF]": ("root", "no token can match"),
    r'root ::= "a\x04"': ("root", "vocabulary has no token"),
    "root ::= <[1000]>": ("root", "outside the vocabulary"),
    'root ::= "a" <end>': ("root", "ends generation"),
    'root ::= tag body\ntag ::= <think> " "?\nbody ::= !</think>+': ("root", "negated token"),
    'root ::= "abc"{1000}{1000}': ("root", "expand"),
    'root ::= "a"{0,' + "9" * 5000 + "}": ("root", "expand"),
    "root ::= " + "(" * 60_000 + '"a"' + ")" * 60_000: ("root", "nest"),
    ladder(3000, "{next}"): ("r500", "open with one another"),
    'root ::= a\na ::= "x" a "1" | "x" b "2" | "y"\nb ::= "x" a "3" | "x" b "4" | "z"': (
        "a",
        "too ambiguous",
    ),
    'root ::= a\na ::= [^x] a "1" | [^x] b "2" | "y"\nb ::= [^x] a "3" | [^x] b "4" | "z"': (
        "a",
        "too ambiguous",
    ),
    "root ::= [^a] root? [ \\t]{1,2} | [^a]": ("root", "too ambiguous"),
    'root ::= word ":" word{1,1000}\nword ::= [a-z]{1,1000}': ("root", "too ambiguous"),
}

# Their stacks stay few for dozens of characters, and then pass any limit.
SLOW_EXPLOSIONS = (
    'root ::= "yes" | "\\n" "a" root{2,4}',
    'root ::= "(" (root root){2,4} | ")" | "-" [ \\t\\n]',
    'root ::= ((. root | [ぁ-ゟ] ")" [^"]{2,4}) "(" root) "ab"{1,2} | "日本"',
    'root ::= i (i [a-z] [^"] | [a-z] | "ぁé") | [ab]+ ("日本" | "(" [a-z])\ni ::= "("+ ")" | "ab" root',
    'root ::= item item+ | " "{0,3}\nitem ::= "((" ("b"{1,2} | item "-aa") | .{2} [a-z]{2} root | [0-9]',
)

# A grammar that is too ambiguous as written, a sentence of it, and a near miss.
AMBIGUOUS = {
    "ladder": (ladder(26, '{next} "a" | {next} "b"'), "x" + "ab" * 13, "xab"),
    "arithmetic": (
        'root ::= sum | t\nsum ::= t "+" root\nt ::= f "*" t | f\nf ::= "(" root ")" | [0-9]+',
        "((1+2)*3)+45",
        "(1+)",
    ),
    "growing with the text": ('root ::= "a" root "b" | "a" root "c" | ""', "aacb", "aac"),
    "behind a prefix": (
        'root ::= "(" s "," s root ")" | "(" s "," s root "]" | "x"\ns ::= "<" [a-z]* ">"',
        "(<a>,<>x]",
        "(<a>x]",
    ),
    "lists": ('root ::= [a-z+-]+ | "(" (root " "*)* ")"', "(+ a (b) --)", "(a))"),
    "twins": ('root ::= ("-" | "-"){1,40}', "-" * 40, "-" * 41),
    "twins in a loop": ('root ::= (("-" | "-") "-")+', "----", "---"),
    "two ways to be empty": ('root ::= "a" ("," root)? ws?\nws ::= " "*', "a,a ", "a, a"),
    "five thousand words": ("root ::= " + "|".join(f'"{n}x"' for n in range(5000)), "4999x", "5000x"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_grammar_passes_as_written(name):
    assert review(HARMLESS[name], VOCABULARY, answered=True).rewritten is None


@pytest.mark.parametrize("text", UNSAFE, ids=lambda text: text[:40])
def test_a_hazard_is_refused_with_its_rule_and_reason(text):
    with pytest.raises(GatewayError) as caught:
        review(text, VOCABULARY, answered=True)
    rule, reason = UNSAFE[text]
    assert (caught.value.code, caught.value.details["rule"]) == (Code.UNSAFE_GRAMMAR, rule)
    assert reason in caught.value.message


@pytest.mark.parametrize("text", SLOW_EXPLOSIONS)
def test_readings_that_multiply_slowly_are_found(text):
    assert "multiply" in find_explosion(Outline(parse(text)), excuse_prose=True).problem


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_grammar_is_rewritten(name):
    text, good, bad = AMBIGUOUS[name]
    rewritten = review(text, VOCABULARY).rewritten
    assert matches(rewritten, good) and not matches(rewritten, bad)


def test_only_tokens_and_uncommon_characters_need_the_vocabulary():
    text = 'root ::= <a> !<[7]> "é日本\\n\\x04" [^a] [\\U00050000-\\U00050001]\nspare ::= <b> "\\x05"'
    tokens = {"<a>": True, 7: False, "<b>": False}
    assert review(text, Vocabulary()) == Questions(tokens, frozenset("\x04\U00040000"))


def test_factoring_keeps_the_language():
    samples = ["".join(chars) for length in range(6) for chars in itertools.product("ab", repeat=length)]
    compared = 0
    for seed in range(70):
        text = lexer.clean(well_formed(random.Random(seed), ['"a"', '"b"', '"ab"', "[ab]", '""']))
        try:
            outline = Outline(parse(text))
            check_structure(outline)
        except GatewayError:
            continue
        expected = [result["valid"] for result in match_samples(text, samples)]
        for rewritten in filter(None, (factor(outline, tails=tails) for tails in (False, True))):
            assert [result["valid"] for result in match_samples(rewritten, samples)] == expected, text
            compared += 1
    assert compared >= 30
