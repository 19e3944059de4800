"""Requests that people report against other servers. tests/cases/README.md explains the format."""

import json
import re
from pathlib import Path

import pytest

from tests.support.served import CHAT, Served, starters
from tests.support.templates import REAL, SHOW_PROMPTS, STAND_INS, last_prompt, model_with, template

REPORTS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "cases/reports.jsonl").read_text().splitlines()
]


def recipe(report):
    name = report["template"]
    return name if name in REAL else STAND_INS[name], report.get("says")


RECIPES = list(dict.fromkeys(recipe(each) for each in REPORTS if "template" in each))


@pytest.fixture(scope="module")
def served(fetched, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("templates"), starters()
    models["chat"]["preload"] = False
    for at, (name, says) in enumerate(RECIPES):
        file = template(name, folder)
        models[f"model-{at}"] = model_with(file, says) if says else model_with(file, source=CHAT)
    with Served({"models": models, "open": ["slots"]}, env=SHOW_PROMPTS) as served:
        yield served


@pytest.mark.parametrize("report", REPORTS, ids=[each["name"] for each in REPORTS])
def test_a_report_gets_its_answer(served, report):
    model = report.get("model") or f"model-{RECIPES.index(recipe(report))}"
    if "body" in report:
        response = served.post(report["path"], report["body"] | {"model": model})
    else:
        response = served.http.get(report["path"].replace("MODEL", model))
    answer = json.dumps(response.json(), sort_keys=True, separators=(",", ":"))
    assert response.status_code == report.get("status", 200), answer
    for pattern in report.get("answer", ()):
        assert re.search(pattern, answer), answer
    for pattern in report.get("prompt", ()):
        assert re.search(pattern, prompt := last_prompt(served, model), re.S), prompt
