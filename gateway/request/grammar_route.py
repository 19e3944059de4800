"""POST /grammar: the verdict that generation would give on a constraint, and on samples of its output."""

from dataclasses import replace

import orjson

from gateway.checks.checker import Checker
from gateway.checks.grammars import NO_BACKEND
from gateway.core.model import Kind
from gateway.fleet.base import Fleet
from gateway.request import admission
from gateway.request.leasing.failover import Failover
from gateway.request.stages import Request


def with_a_model(fleet: Fleet, request: Request) -> Request:
    """With none named, any chat model can judge a grammar."""
    if request.asked.get("model"):
        return request
    chats = (each.name for each in fleet.status().models if each.kind is Kind.CHAT)
    return replace(request, asked=request.asked | {"model": next(filter(request.allowed, chats), None)})


async def report(fleet: Fleet, failover: Failover, checker: Checker, request: Request) -> bytes:
    reading = request.dialect.read(request.asked)
    grammar, model = reading.constraints.grammar, None
    if grammar or reading.body.get("model"):
        admitted = await admission.resolve(fleet, failover, with_a_model(fleet, request))
        model = admitted.model.name
        contract = (await admission.check_constraints(failover, checker, admitted)).contract
    else:
        contract = await admission.contract_for(checker, request, reading, NO_BACKEND)
    verdict = {"valid": True, "kind": "grammar" if grammar else "schema", "model": model}
    if contract is None:
        return orjson.dumps(verdict | {"checked": False})
    samples = await checker.test_samples(contract, grammar, reading.body["samples"])
    schema = contract.output and orjson.Fragment(contract.output.rewrite.schema)
    notes = {"relaxed": contract.relaxed, "warnings": await checker.warnings(contract)}
    return orjson.dumps(verdict | notes | {"schema": schema, "samples": samples})
