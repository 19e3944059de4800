"""POST /grammar: the verdict that generation would give on a constraint, and on samples of its output."""

import orjson

from gateway.core.model import Kind
from gateway.pipeline.job import Job
from gateway.pipeline.pipeline import Pipeline


async def try_out(pipeline: Pipeline, job: Job) -> bytes | None:
    """With no model named, any chat model judges a grammar, and a schema needs none."""
    body, reading, fleet = job.body, job.dialect.read(job.body), pipeline.fleet
    grammar = reading.constraints.grammar
    if not body.get("model") and (grammar or not fleet.judges):
        chats = (each.name for each in fleet.status().models if each.kind is Kind.CHAT)
        body["model"] = next(filter(job.allowed, chats), None)
    if not fleet.judges:
        return await pipeline.run(job)
    model = await pipeline.resolve(job) if grammar or body.get("model") else None
    promise = await pipeline.check_constraints(job, model, reading)
    report = {"valid": True, "kind": "grammar" if grammar else "schema", "model": model and model.name}
    if promise is None:
        return orjson.dumps(report | {"checked": False})
    samples = await pipeline.judge.test_samples(promise, grammar, body["samples"])
    return orjson.dumps(
        report | {"relaxed": promise.relaxed, "schema": body.get("json_schema"), "samples": samples}
    )
