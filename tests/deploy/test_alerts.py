"""promtool evaluates each alert over series that should fire it, and over a near miss that should not."""

import subprocess

import pytest
import yaml

from deploy.monitoring.__main__ import FOLDER, generate
from deploy.monitoring.alerts import ALERTS
from gateway.telemetry.metrics import PREFIX

FRONT, NODE = 'role="front",instance="f"', 'role="node",instance="n"'
ALONE = 'instance="a"'
CHAT = 'model="chat"'


def series(name, values, *labels):
    """One sample a minute. `values` is in promtool's notation, up to the count."""
    full = name if name == "up" else f"{PREFIX}_{name}"
    return {"series": f'{full}{{job="llama-gateway",{",".join(labels)}}}', "values": f"{values}x40"}


def requests(where, **per_minute):
    return [
        series("requests_total", f"0+{n}", where, CHAT, f'code="{code}"') for code, n in per_minute.items()
    ]


def first_tokens(slow):
    counts = {"30.0": 100 - slow, "60.0": 100, "+Inf": 100}
    name = "time_to_first_token_seconds_bucket"
    return [series(name, f"0+{count}", NODE, CHAT, f'le="{bound}"') for bound, count in counts.items()]


def queue(where, waiting):
    return [series("queue_depth", waiting, where, CHAT), series("slots", 4, where, CHAT)]


def loads(ready):
    return [
        series("backend_loads_total", "0+1", NODE, CHAT, 'outcome="error"'),
        series("backends", ready, NODE, CHAT, 'state="ready"'),
    ]


def crashes(count):
    return [series("backend_restarts_total", f"0x24 {count}", NODE, CHAT, 'reason="crash"')]


CASES = {
    "Absent": ([series("config_valid", 1, NODE)], [series("config_valid", 1, ALONE)]),
    "Down": ([series("up", 0, NODE)], [series("up", "1x27 0", NODE)]),
    "NoNodes": ([series("nodes", 0, FRONT, 'state="ready"')], [series("nodes", 0, ALONE, 'state="ready"')]),
    "RequestsFailing": (
        requests(ALONE, ok=90, backend_failed=10),
        # Refusals are the clients' doing, and the front hid these failures by retrying.
        requests(FRONT, ok=50, invalid_grammar=25, unsupported_by_backend=25)
        + requests(NODE, backend_failed=50),
    ),
    "QueueFull": (
        requests(FRONT, queue_full=1),
        requests(FRONT, rate_limited=9) + requests(NODE, queue_full=9),
    ),
    "Backlog": (queue(NODE, 5), queue(NODE, 4) + queue(FRONT, 9)),
    "SlowFirstToken": (first_tokens(6), first_tokens(4)),
    "BackendsCrashing": (crashes(3), crashes(2)),
    "LoadFailing": (loads(ready=0), loads(ready=1)),
    "RequestQuarantined": (
        [series("quarantines_total", "0x24 1", NODE, CHAT)],
        [series("quarantines_total", "0x4 1", NODE, CHAT)],
    ),
    "ModelsThrashing": (
        [series("evictions_total", "0+1", NODE, CHAT)],
        [series("evictions_total", "0+0.5", NODE, CHAT)],
    ),
    "ConfigInvalid": ([series("config_valid", 0, FRONT)], [series("config_valid", "0x27 1", FRONT)]),
    "StateDown": ([series("state_up", 0, FRONT)], [series("state_up", "1x27 0", FRONT)]),
}


@pytest.mark.parametrize("name", [alert.name for alert in ALERTS])
def test_an_alert_fires_on_its_fault_and_not_on_a_near_miss(name, tmp_path):
    firing = f'count(ALERTS{{alertname="LlamaGateway{name}",alertstate="firing"}}) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": inputs,
            "promql_expr_test": [
                {"expr": firing, "eval_time": "30m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
        }
        for inputs, count in zip(CASES[name], (1, 0), strict=True)
    ]
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", file], check=True)


def test_the_committed_files_are_current():
    committed = {path: path.read_text() for path in FOLDER.rglob("*.*")}
    assert committed == generate(), "run `python -m deploy.monitoring`"
