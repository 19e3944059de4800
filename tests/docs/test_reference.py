"""The generated reference is current, and says what the code does."""

import re
import runpy
from pathlib import Path

import pytest

from deploy.monitoring.alerts import ALERTS
from gateway.config import settings
from gateway.config.keys import KeyLimits
from gateway.core.errors import Code
from gateway.core.status import FleetStatus
from gateway.telemetry.metrics import PREFIX, Metrics

FOLDER = Path(__file__).parents[2] / "docs/reference"


def documented(page, heading):
    sections = re.split(r"^#+ ", (FOLDER / page).read_text(), flags=re.M)
    return next(each for each in sections if each.startswith(heading + "\n"))


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(FOLDER / "generate.py"))["generate"]()
    stale = [page.name for page, text in pages.items() if page.read_text() != text]
    assert stale == [], "run `python docs/reference/generate.py`"


@pytest.mark.parametrize(
    ("heading", "section", "required"),
    [
        ("Top level", settings.Settings, {}),
        ("Models", settings.ModelSettings, {"source": "x"}),
        ("Keys", settings.ApiKey, {"key": "x"}),
        ("Limits of a key", KeyLimits, {}),
        ("Prompt cache", settings.PromptCacheSettings, {"size": 1}),
        ("HTTPS", settings.Tls, {}),
        ("Timeouts", settings.Timeouts, {}),
        ("Limits", settings.Limits, {}),
        ("Kubernetes", settings.Kubernetes, {"service": "x"}),
    ],
)
def test_the_manual_has_every_key_and_its_default(heading, section, required):
    rows = dict(re.findall(r"^`(\w+)` \|([^|]*)\|", documented("configuration.md", heading), re.M))
    fields = {field.alias or name: field for name, field in section.model_fields.items()}
    assert rows.keys() == fields.keys()
    for key, field in fields.items():
        if isinstance(field.default, int | float | str):
            beside = {"urls": ["http://127.0.0.1:9"]} if key == "api" else required
            given = section.model_validate({key: rows[key].strip(" `")} | beside)
            assert given.model_dump(by_alias=True)[key] == field.default


def test_the_manual_has_every_error_code():
    rows = re.findall(r"^(\d+) \| `(\w+)`", documented("errors.md", "Errors"), re.M)
    assert rows == [(str(code.status), code.value) for code in Code]


def test_the_manual_has_every_alert():
    headings = re.findall(r"^## LlamaGateway(\w+)$", (FOLDER / "alerts.md").read_text(), re.M)
    assert headings == [alert.name for alert in ALERTS]


def test_the_manual_has_every_metric_with_its_labels():
    metrics = Metrics()
    metrics.watch(lambda: FleetStatus("node", True))
    metrics.declare("chat")
    text = (FOLDER / "metrics.md").read_text()
    rows = dict(re.findall(r"^`(\w+)(?:\{(.*)\})?` \| (?:counter|gauge|histogram) ", text, re.M))
    declared = {
        family.name.removeprefix(f"{PREFIX}_") + ("_total" if family.type == "counter" else ""): family
        for family in metrics.registry.collect()
        if "_process_" not in family.name
    }
    assert rows.keys() == declared.keys()
    for name, family in declared.items():
        assert {",".join(sample.labels) for sample in family.samples} <= {rows[name]}
