"""Serves mixed traffic from real backends while they are killed and frozen and the config is reloaded.

python -m tests.chaos.soak --seed 1 --minutes 30

With --neighbour, the trouble is not faults but another key, which sends what is legal and costly.

The seed fixes each client's requests and the order of the faults; how they interleave depends on timing.
"""

import argparse
import contextlib
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from gateway.checks.sandbox import worker
from gateway.checks.sandbox.sandbox import Caps
from tests.chaos.neighbour import soak_with_neighbour
from tests.chaos.traffic import Client, generation, lookups
from tests.support.served import Served, starters, until

CLIENTS = 4
CHECKERS = 2 * Caps().lane_width + 3  # processes that check constraints; spare ones end after minutes
RECOVERY = 90  # seconds for every model to be back, and for what was borrowed to be returned
MEMORY_SLACK = 12 * 2**20  # pages that a few live objects pin, and the backends' logs
CLAIMS = (
    *("valid request failed", "replay diverged", "no terminal event", "constraint broken"),
    *("bad request mishandled", "backend failed by itself", "model stayed down", "leak"),
)


@dataclass
class Report:
    visits: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    recoveries: dict = field(default_factory=dict)
    failures: list = field(default_factory=list)  # a claim, and the evidence against it
    before: dict = field(default_factory=dict)
    after: dict = field(default_factory=dict)

    def __str__(self):
        tally = Counter(claim for claim, _ in self.failures)
        rows = {
            "requests": self.visits,
            "faults": self.faults,
            "recoveries": self.recoveries,
            "resources": {name: f"{self.before[name]} -> {self.after[name]}" for name in self.after},
            "failures": {claim: tally[claim] for claim in CLAIMS},
        }
        lines = [f"{claim}: {evidence[:900]}" for claim, evidence in self.failures[:20]]
        lines += [
            f"{title:12}" + ", ".join(f"{k} {v}" for k, v in row.items()) for title, row in rows.items()
        ]
        return "\n".join(lines)


def config(stall, **chat):
    models = {name: model | {"preload": True} for name, model in starters().items()}
    models["chat"] |= {"replicas": 2, "context": 512} | chat
    return {"timeouts": {"stall": stall}, "models": models}


class Saboteur:
    """One fault at a time, each kind in turn, aimed only at the gateway's own backends."""

    def __init__(self, served, rng):
        self._served, self._rng = served, rng

    def faults(self):
        kinds = [self.kill, self.kill, self.freeze, self.pause, self.reload, self.bad_reload]
        while True:
            yield from self._rng.sample(kinds, len(kinds))

    def kill(self):
        self._backend().kill()

    def freeze(self):
        self._backend().suspend()

    def pause(self):
        backend = self._backend()
        backend.suspend()
        time.sleep(1)
        backend.resume()

    def reload(self):
        """A new context replaces the chat backends, and a new alias does not."""
        chat = {"context": self._rng.choice([512, 768]), "aliases": [f"a{self._rng.randrange(1000)}"]}
        self._served.reconfigure(config(self._served.config["timeouts"]["stall"], **chat))

    def bad_reload(self):
        good = self._served.config
        self._served.write_config(good | {"no_such_key": 1})
        assert self._served.http.post("/admin/reload").is_client_error
        self._served.reconfigure(good)

    def _backend(self):
        name = self._rng.choice(["chat"] * 4 + ["embed", "rerank"])
        return psutil.Process(random.choice(until(lambda: self._served.pids(name), RECOVERY)))


def soak(seed, seconds, between_faults=8, stall=30):
    report, rng = Report(), random.Random(seed)
    with Served(config(stall)) as served:
        _warm_up(served, report)
        report.before = _resources(served)
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [Client(served.url, random.Random(f"{seed}/{number}")) for number in range(CLIENTS)]
            runs = [pool.submit(_keep_visiting, client, end, report) for client in clients]
            for fault in Saboteur(served, rng).faults():
                time.sleep(between_faults * rng.uniform(0.25, 1.75))
                if time.monotonic() > end:
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    fault()
                    report.faults[fault.__name__] += 1
            for run in runs:
                report.visits += run.result()
        _check_recovery(served, report)
        _check_resources(served, report)
        for name in ("backend_restarts", "retries", "resumes"):
            report.recoveries[name] = int(served.metric(f"{name}_total"))
        unprovoked = re.findall(r'.*"cause":"(?:crash|stall)".*"backend failed".*', served.log)
        report.failures += [("backend failed by itself", line) for line in unprovoked]
    return report


def _keep_visiting(client, end, report):
    visits = Counter()
    with client.http:
        while time.monotonic() < end:
            kind, failure = client.visit()
            visits[kind] += 1
            report.failures += [failure] if failure else []
    return visits


def _ask_every_model(served, report):
    """Enough chats at once to reach both replicas."""
    rng = random.Random(0)
    client = Client(served.url, rng)
    errands = [*lookups(), *(generation(rng, path="/completion") for _ in range(CLIENTS))]
    with client.http, ThreadPoolExecutor(len(errands)) as pool:
        report.failures += filter(None, pool.map(client.valid, errands))


def _warm_up(served, report):
    """What is set up on first use belongs to the baseline."""
    until(lambda: not _down(served), RECOVERY)
    _ask_every_model(served, report)


def _down(served):
    """The models that lack a replica, or have one that is frozen."""

    def running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return False

    models = served.config["models"].items()
    return [name for name, model in models if sum(map(running, served.pids(name))) < model.get("replicas", 1)]


def _check_recovery(served, report):
    """A frozen backend is noticed only by a request, so requests keep coming."""
    give_up = time.monotonic() + RECOVERY
    while _down(served) and time.monotonic() < give_up:
        _ask_every_model(served, report)
    report.failures += [("model stayed down", str(served.model(name))) for name in _down(served)]
    _ask_every_model(served, report)


def _prompt_files(pid):
    sizes = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes += [link.stat().st_size] if "memfd:prompt" in str(link.readlink()) else []
    return sizes


def _resources(served):
    gateway = psutil.Process(served.process.pid)
    cached = served.metric("verdict_cache_bytes")  # which has a bound of its own
    children = gateway.children(recursive=True)
    checkers = sum(worker.__name__ in child.as_dict(["cmdline"], [])["cmdline"] for child in children)
    prompts = _prompt_files(gateway.pid)  # the memory tier's, which has a bound too
    return {
        "uncounted prompts": sum(prompts) > served.metric("prompt_cache_memory_bytes"),
        "checkers": checkers,  # each with two pipes and a task, which the other rows leave out
        "memory": int(gateway.memory_info().rss - cached),
        "descriptors": gateway.num_fds() - 2 * checkers - len(prompts),
        "tasks": int(served.metric("tasks")) - checkers,
        "processes": len(children) - checkers,
        "busy slots": int(served.metric("slots_busy") + served.metric("queue_depth")),
    }


def _check_resources(served, report):
    allowed = report.before | {"memory": report.before["memory"] + MEMORY_SLACK, "checkers": CHECKERS}
    give_up = time.monotonic() + RECOVERY
    while True:
        report.after = _resources(served)
        leaks = [name for name, amount in report.after.items() if amount > allowed[name]]
        if not leaks or time.monotonic() > give_up:
            break
        time.sleep(0.5)
    report.failures += [("leak", name) for name in leaks]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--neighbour", action="store_true")
    options = parser.parse_args()
    seconds = options.minutes * 60
    report = soak_with_neighbour(seconds) if options.neighbour else soak(options.seed, seconds)
    print(report)
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
