"""POST /grammar: the verdict that generation would give on a constraint, and on samples of its output."""

import orjson

from gateway.core.model import Kind
from gateway.fleet.base import Fleet
from gateway.request import admission
from gateway.request.leasing.failover import Failover
from gateway.request.job import Job
from gateway.checks.checker import Checker
from gateway.checks.grammars import NO_BACKEND


def name_a_model(fleet: Fleet, job: Job) -> None:
    """With none named, any chat model can judge a grammar."""
    request = job.request
    if not request.body.get("model"):
        chats = (each.name for each in fleet.status().models if each.kind is Kind.CHAT)
        job.request = request._replace(body=request.body | {"model": next(filter(job.allowed, chats), None)})


async def report(fleet: Fleet, failover: Failover, checker: Checker, job: Job) -> None:
    reading = job.reading = job.request.dialect.read(job.request.body)
    grammar, model = reading.constraints.grammar, None
    if grammar or reading.body.get("model"):
        name_a_model(fleet, job)
        await admission.resolve(fleet, failover, job)
        model = job.model.name
        if admission.is_constrained(job):
            await admission.check_constraints(failover, checker, job)
    else:
        await admission.admit_constraints(checker, job, NO_BACKEND)
    verdict = {"valid": True, "kind": "grammar" if grammar else "schema", "model": model}
    if (contract := job.contract) is None:
        job.response = orjson.dumps(verdict | {"checked": False})
        return
    samples = await checker.test_samples(contract, grammar, reading.body["samples"])
    schema = contract.output and orjson.Fragment(contract.output.rewrite.schema)
    job.response = orjson.dumps(verdict | {"relaxed": contract.relaxed, "schema": schema, "samples": samples})
