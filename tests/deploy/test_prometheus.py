"""A real Prometheus scrapes a front and its node through mixed load and faults."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from deploy.monitoring.__main__ import FOLDER
from deploy.monitoring.alerts import ALERTS
from tests.support.answers import chat, read, stream
from tests.support.apis import tool
from tests.support.conversations import Conversation, unload
from tests.support.models.puppet import puppet_model
from tests.support.served import EMBED, ONE_THREAD, RERANK, Served, chat_model, until

COMPLETIONS = "/v1/chat/completions"
CLUSTER = "llama-gateway"
ALONE = "alone"  # the node again, scraped as a gateway with no front would be
SCRAPER = {"name": "prometheus", "key": "scraper", "models": []}
SECRET = "between-front-and-node"
ROUNDS = 2  # a rate needs a series to grow after it was first seen
COUNT = chat("Count from 1 to 50, with commas.", max_tokens=24, ignore_eos=True)
DEADLY = chat(model="trusting", max_tokens=8, grammar='root ::= "a" [z-a]')
QUERIES = {
    f"{panel['title']}/{target['refId']}": target["expr"]
    for path in sorted((FOLDER / "dashboards").iterdir())
    for panel in json.loads(path.read_text())["panels"]
    for target in panel.get("targets", ())
}


class Prometheus:
    def __init__(self, http):
        self.http = http

    def query(self, text, job=CLUSTER):
        """Fills in Grafana's variables, and returns the samples that are numbers."""
        text = text.replace("$job", job).replace("$model", ".*").replace("$__rate_interval", "5m")
        answer = self.http.get("/api/v1/query", params={"query": text}).raise_for_status().json()
        samples = [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]
        return [(labels, value) for labels, value in samples if math.isfinite(value)]

    def catch_up(self):
        now = time.time()
        until(lambda: len(self.query(f"timestamp(llama_gateway_config_valid) > {now}")) == 3)


@contextlib.contextmanager
def scraping(front, node, folder):
    def job(name, *targets):
        listed = [
            {"targets": [each.url.removeprefix("http://")], "labels": labels} for each, labels in targets
        ]
        return {"job_name": name, "authorization": {"credentials": SCRAPER["key"]}, "static_configs": listed}

    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FOLDER / "alerts.yaml")],
        "scrape_configs": [
            job(CLUSTER, (front, {"role": "front"}), (node, {"role": "node"})),
            job(ALONE, (node, {})),
        ],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = ["prometheus", "--config.file=config.yaml", "--storage.tsdb.path=data"]
    log = folder / "log"
    with (
        log.open("wb") as output,
        subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder, stderr=output) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            until(lambda: "ready to receive" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Prometheus(http)
        finally:
            process.kill()


def embed(front):
    return front.post("/v1/embeddings", {"model": "embed", "input": "a llama"})


def mixed_load(front):
    codes = [
        stream(front, COMPLETIONS, chat(max_tokens=4)).code,
        stream(front, COMPLETIONS, chat(max_tokens=4, grammar='root ::= "yes" | "no"')).code,
        read(front.post(COMPLETIONS, chat(grammar="root ::= ("))).code,
        read(front.post(COMPLETIONS, chat(model="broken"))).code,
        read(embed(front)).code,
    ]
    assert codes == [None, None, "invalid_grammar", "model_unavailable", None]


def faults(front, node, prometheus):
    conversation = Conversation(0, "long", tokens=7000)  # a puppet reads fewer faster than a restore
    for _ in range(ROUNDS):
        conversation.turn(front)
        repaired = front.post(COMPLETIONS, chat(model="caller", tools=[tool("clock")]))
        assert repaired.headers["X-Gateway-Repaired"] == "misplaced_call"
        unload(node, "long")
        prometheus.catch_up()

    resumed = stream(front, COMPLETIONS, COUNT, after=2, then=lambda: node.signal_busy("chat"))
    assert resumed.done and not resumed.error

    os.kill(node.pids("embed")[0], signal.SIGSTOP)  # so that it is killed before it can answer
    with ThreadPoolExecutor() as threads:
        retried = threads.submit(embed, front)
        node.signal_busy("embed")
        assert retried.result().status_code == 200

    node.reconfigure(node.config | {"max_loaded": 1})  # so that the next load evicts
    assert read(front.post(COMPLETIONS, DEADLY)).code == "request_quarantined"
    assert stream(front, COMPLETIONS, chat(model="trusting", max_tokens=1)).done


@pytest.fixture(scope="module")
def prometheus(fetched, tmp_path_factory):
    models = {
        "chat": chat_model(preload=True),
        "trusting": chat_model(validate=False, llama_build=9222),
        "broken": chat_model(args=["--no-such-flag"]),
        "embed": {"source": EMBED, "args": ONE_THREAD},
        "long": puppet_model(context=8192),
        "caller": puppet_model('{"name": "clock", "arguments": {}}'),
        "unused": {"source": RERANK, "args": ONE_THREAD},
    }
    cache = {"prompt_cache": {"size": "1GiB", "dir": str(tmp_path_factory.mktemp("prompts"))}}
    keys = [SCRAPER, {"name": "shop", "key": "client"}]
    with (
        Served(
            {"models": models, "api_keys": [SCRAPER], "cluster_secret": SECRET} | cache, key=SECRET
        ) as node,
        Served({"nodes": [node.url], "api_keys": keys, "cluster_secret": SECRET}, key="client") as front,
        scraping(front, node, tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):
        for _ in range(ROUNDS):
            mixed_load(front)
            prometheus.catch_up()
        faults(front, node, prometheus)
        prometheus.catch_up()
        yield prometheus


def test_every_panel_shows_the_load_and_the_faults(prometheus):
    found = {name: [value for _, value in prometheus.query(query)] for name, query in QUERIES.items()}
    assert [name for name, values in found.items() if not values] == []
    # The load is over, so these gauges are back at zero. Everything else must have moved.
    idle = {"Slots in use/A", "Waiting/A", "Slots/A", "Queue depth/A", "Requests in flight/A"}
    assert {name for name, values in found.items() if not any(values)} == idle


def test_a_gateway_with_no_front_fills_the_same_panels(prometheus):
    empty = [name for name, query in QUERIES.items() if not prometheus.query(query, ALONE)]
    assert empty == ["Nodes by state/A"]


@pytest.mark.parametrize("job", [CLUSTER, ALONE])
def test_nothing_is_counted_by_both_roles(prometheus, job):
    def totals(panel, label):
        counted = re.sub(r"rate\((.*?)\[\$__rate_interval\]\)", r"\1", QUERIES[panel])
        return {labels.get(label): value for labels, value in prometheus.query(counted, job)}

    assert totals("Refusals by reason/A", "code") == {"invalid_grammar": ROUNDS, "request_quarantined": 1}
    assert totals("Failures by reason/A", "code") == {"model_unavailable": ROUNDS}
    assert totals("Slots/B", "model")["trusting"] == chat_model()["slots"]
    assert totals("Ready backends/A", None) == {None: 1}


def test_tokens_are_counted_under_the_clients_key(prometheus):
    assert [labels for labels, _ in prometheus.query(QUERIES["Generated, by key/A"])] == [{"key": "shop"}]


def test_alerts_read_series_that_exist_and_see_the_faults(prometheus):
    for alert in ALERTS:
        for selector in re.findall(r"\w+\{.*?\}", alert.query):
            assert prometheus.query(selector) or "queue_full" in selector, selector

    def raised():
        return {labels["alertname"].removeprefix("LlamaGateway") for labels, _ in prometheus.query("ALERTS")}

    until(lambda: raised() >= {"RequestsFailing", "LoadFailing", "RequestQuarantined"})


def test_a_scrape_covers_a_model_without_loading_it(prometheus):
    loads = prometheus.query('llama_gateway_backend_loads_total{model="unused"}')
    assert loads and not any(value for _, value in loads)
