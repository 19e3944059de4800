"""Sends seeded grammars, schemas and parameters through the gateway to a real backend.

python -m tests.chaos.fuzz --seed 1 --cases 10000 [--build 9222]
python -m tests.chaos.fuzz --seed 1 --only 17 942      # replays cases, one at a time
"""

import argparse
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.chaos.cases import make_case
from tests.chaos.oracle import Unjudged, obeys_grammar, obeys_schema
from tests.support.answers import Answer, read
from tests.support.served import ONE_THREAD, Served, chat_model

SLOTS = 4
TEMPLATE = Path(__file__).with_name("terse.jinja")
REQUEST_FAULTS = ("generation_failed", "request_quarantined")


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)  # by kind of case and how it ended
    findings: dict = field(default_factory=dict)  # by case number
    restarts: int = 0


def config(build):
    model = chat_model(slots=SLOTS, preload=True, args=[*ONE_THREAD, "--chat-template-file", str(TEMPLATE)])
    return {"llama_build": build, "timeouts": {"stall": 30}, "models": {"chat": model}}


def fuzz(served, seed, numbers, concurrency=SLOTS, say=lambda line: None):
    report = Report()

    def run(number):
        case, before = make_case(seed, number), report.restarts
        try:
            outcome, finding = judge(case, ask(served, case))
        except (httpx.HTTPError, ValueError) as error:
            outcome, finding = "broken", f"no readable answer: {error!r}"
        # The gateway hides a death by trying again, so only its counter tells.
        report.restarts = int(served.metric("backend_restarts_total"))
        if report.restarts > before:
            finding = f"a backend died or stalled meanwhile; {finding or outcome}"
        return number, case, outcome, finding

    with ThreadPoolExecutor(concurrency) as pool:
        for done, (number, case, outcome, finding) in enumerate(pool.map(run, numbers), 1):
            report.outcomes[case.kind, outcome] += 1
            if finding:
                report.findings[number] = finding
                say(f"case {number}: {finding[:300]!r}\n    {case.path} {json.dumps(case.body)[:600]}")
            if done % 500 == 0:
                say(f"{done} cases, {len(report.findings)} findings, {report.restarts} restarts")
    return report


def ask(served, case):
    """One Answer for each choice."""
    response = served.post(case.path, case.body)
    if response.text.startswith("["):
        whole = Answer(response.status_code, done=True, events=response.json())
    else:
        whole = read(response)
    if whole.error:
        return [whole]
    choices = {}
    for event in whole.events:
        for part in event.get("choices", [event]):
            choice = choices.setdefault(part.get("index", 0), Answer(whole.status, done=whole.done))
            choice.take({"choices": [part]} if "choices" in event else event)
    return list(choices.values())


def judge(case, choices):
    """How the case ended, and what is wrong with that, if anything."""
    first = choices[0]
    if first.error:
        status = first.error.get("status", first.status)
        dropped = first.code == "output_violates_schema" and case.grammar
        faulty = (status >= 500 and status != 501) or dropped or first.code in REQUEST_FAULTS
        return first.code, f"{status} {first.code}: {first.error['message']}" if faulty else None
    if not all(choice.done and choice.finish for choice in choices):
        return "broken", "the answer has no end"
    outcome = "cut" if first.finish == "length" else "finished"
    try:
        wrong = [choice for choice in choices if not obeys(case, choice)]
    except Unjudged:
        return f"{outcome}, not judged", None
    return outcome, f"unconstrained: {wrong[0].text!r} {wrong[0].calls or ''}" if wrong else None


def obeys(case, choice):
    stopped = any(event.get("stop_type") == "word" for event in choice.events)
    finished = choice.finish != "length" and not stopped
    text = choice.text if finished else choice.text.rstrip("\ufffd")  # a cut may split a character
    if case.kind == "call":
        calls = choice.calls.values()
        return bool(calls) and all(obeys_schema(case.schema, call[1], finished) for call in calls)
    if case.grammar:
        return obeys_grammar(case.grammar, text, finished)
    return case.schema is None or obeys_schema(case.schema, text, finished)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--build", help="as `llama_build` takes it")
    parser.add_argument("--only", type=int, nargs="+", metavar="CASE")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    numbers, started = options.only or range(options.cases), time.monotonic()
    with Served(config(options.build)) as served:
        report = fuzz(served, options.seed, numbers, 1 if options.only else SLOTS, print)
        for (kind, outcome), count in sorted(report.outcomes.items()):
            print(f"{kind:12}{outcome:28}{count:6}")
        print(
            f"{len(numbers)} cases on build {options.build} in {time.monotonic() - started:.0f} s:"
            f" {len(report.findings)} findings, {report.restarts} backend restarts"
        )
    return bool(report.findings or report.restarts)


if __name__ == "__main__":
    sys.exit(main())
