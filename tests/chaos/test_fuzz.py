import pytest

from tests.chaos.cases import Case, make_case
from tests.chaos.fuzz import config, fuzz, judge
from tests.support.answers import Answer
from tests.support.served import Served

LIST = Case(
    "grammar", "", {}, grammar='root ::= "[" item ("," item){0,2} "]" # no more\nitem ::= [^\\],]+ | root'
)
HOLLOW = Case("grammar", "", {}, grammar='root ::= "a" [] "b" [^] .')
COUNT = Case("schema", "", {}, schema={"type": "array", "items": {"maximum": 5}})


def test_a_slice_of_the_fuzzer_finds_nothing(fetched):
    with Served(config(None)) as served:
        report = fuzz(served, seed=1, numbers=range(80))
    assert (report.findings, report.restarts) == ({}, 0)
    assert {"finished", "cut", "invalid_grammar", "unsafe_grammar"} <= {
        ending for _, ending in report.outcomes
    }


def test_a_case_depends_on_its_seed_and_number_alone():
    assert make_case(1, 7) == make_case(1, 7) != make_case(2, 7)


def test_an_answer_to_a_malformed_schema_is_not_judged():
    case = Case("schema", "", {}, schema={"enum": 3})
    assert judge(case, [Answer(200, "1", finish="stop", done=True)]) == ("finished, not judged", None)


@pytest.mark.parametrize(
    ("case", "text", "finish", "faulty"),
    [
        (LIST, "[a,[b]]", "stop", False),
        (LIST, "[a,", "length", False),
        (LIST, "[a,", "stop", True),
        (LIST, "[a,b,c,", "length", True),
        (LIST, "Sure", "length", True),
        (LIST, "[a]", None, True),
        (HOLLOW, "abc", "stop", False),
        (HOLLOW, "abcd", "stop", True),
        (COUNT, "[5]", "stop", False),
        (COUNT, "[6]", "stop", True),
        (COUNT, '["a', "length", False),
        (COUNT, "Sure", "length", True),
    ],
)
def test_the_judge_tells_a_constrained_answer_from_others(case, text, finish, faulty):
    assert bool(judge(case, [Answer(200, text, finish=finish, done=True)])[1]) == faulty
