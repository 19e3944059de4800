"""Requests that go wrong on a bare llama-server. tests/cases/README.md explains the format."""

import json
import re
from pathlib import Path

import jsonschema_rs
import pytest

from tests.support.answers import read

CASES = [
    json.loads(line) for line in (Path(__file__).parents[1] / "cases/requests.jsonl").read_text().splitlines()
]
# The starter takes seconds over a tool call. It keeps the case whose prompt dictates the arguments.
FOR_A_PUPPET = {case["name"] for case in CASES if "tools" in case["body"]} - {"boolean schema in a tool"}
GENERATING = ("/v1/chat/completions", "/completion")


def expand(value):
    if isinstance(value, list):
        return [expand(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$repeat" in value:
        return value["$repeat"][0] * value["$repeat"][1]
    if "$join" in value:
        return "".join(expand(value["$join"]))
    return {key: expand(item) for key, item in value.items()}


def check_served(case, body, answer):
    assert answer.status == 200 and not answer.error and answer.done, answer
    if case["path"] in GENERATING:
        assert answer.finish
    if "match" in case:
        assert re.fullmatch(case["match"], answer.text), answer.text
    if case.get("obeys") and answer.finish != "length":
        spelling = body["response_format"]
        jsonschema_rs.validate(spelling.get("json_schema", spelling)["schema"], json.loads(answer.text))
    if "tool" in case:
        ((name, arguments),) = answer.calls.values()
        assert (name, answer.text) == (case["tool"], "")
        if answer.finish != "length":
            jsonschema_rs.validate(body["tools"][0]["function"]["parameters"], json.loads(arguments))


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
@pytest.mark.parametrize("build", ["gateway", "old_gateway"])
def test_a_case_gets_its_answer_and_the_backend_lives(request, build, case):
    body = expand(case["body"])
    if case["name"] in FOR_A_PUPPET:
        build, body = build.replace("gateway", "puppet_gateway"), body | {"model": "caller"}
    served = request.getfixturevalue(build)
    served.post("/tokenize", {"model": body["model"], "content": "up"}).raise_for_status()
    before, texts = served.pids(body["model"]), []
    for streaming in (False, True) if case["path"] in GENERATING else (False,):
        answer = read(served.post(case["path"], body | {"stream": True} if streaming else body))
        texts.append(answer.text)
        if case["expect"] == "refuse" or (case["expect"] == "either" and answer.error):
            assert answer.error, answer
            assert answer.error.get("status", answer.status) in (400, 422), answer
            assert case["expect"] == "either" or answer.status != 200
            assert answer.code == case.get("code", answer.code)
        else:
            check_served(case, body, answer)
    if case.get("same"):
        assert texts[0] == texts[1] != ""
    assert served.pids(body["model"]) == before
    assert served.metric("backend_restarts_total") == 0
