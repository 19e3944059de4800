"""What models put out in an agent's turn. tests/cases/README.md explains the format."""

import json
import re
from pathlib import Path

import pytest

from tests.support.apis import PATHS, Said, read_response
from tests.support.served import Served
from tests.support.templates import REAL, STAND_INS, model_with, template

TURNS = list(map(json.loads, (Path(__file__).parents[1] / "cases/turns.jsonl").read_text().splitlines()))
SAME_SYNTAX = STAND_INS | {
    "Qwen-Qwen3-0.6B": "json-thinking",
    "google-gemma-4-31B-it": "quoted-calls",
    "meta-llama-Llama-3.1-8B-Instruct": "bare-calls",
}
APIS = {path: api for api, path in PATHS.items()}
USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture(scope="module", params=[None, 9222], ids=["newest", "9222"])
def served(fetched, request):
    models = {}
    for at, turn in enumerate(TURNS):
        name = turn["template"] if turn["template"] in REAL else SAME_SYNTAX[turn["template"]]
        models[f"model-{at}"] = model_with(template(name, None), turn["says"])
    with Served({"models": models, "llama_build": request.param, "max_loaded": 2}) as served:
        yield served


@pytest.mark.parametrize("at", range(len(TURNS)), ids=[each["name"] for each in TURNS])
def test_a_turn_gets_its_answer_streamed_and_not(served, at):
    turn = TURNS[at]
    plain, streamed = (
        served.post(turn["path"], turn["body"] | {"model": f"model-{at}", "stream": stream} | USAGE)
        for stream in (False, True)
    )
    answer = json.dumps(plain.json(), sort_keys=True, separators=(",", ":"))
    assert plain.status_code == streamed.status_code == 200, answer
    for pattern in turn["answer"]:
        assert re.search(pattern, answer), answer
    assert gist(read_response(APIS[turn["path"]], streamed)) == gist(read_response(APIS[turn["path"]], plain))


def gist(said: Said):
    calls = [(name, None if said.cut else json.loads(arguments)) for name, arguments in said.calls]
    return said.text, said.reasoning, calls, said.cut, said.error, said.generated
